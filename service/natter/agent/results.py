"""Makes whatever a tool returned into a message that can be stored and sent to a model."""

import msgspec

from natter.agent.messages import Content, Image, Text, ToolCall, ToolMessage
from natter.agent.run import CallRules
from natter.agent.text import cut, plain, well_formed
from natter.agent.tool import ToolResult

_MAX_PARTS = 1000
_MAX_DETAILS_BYTES = 256 << 10


def to_message(call: ToolCall, result: ToolResult, rules: CallRules) -> ToolMessage:
    try:
        content, details = _bounded_content(result, rules), _bounded_details(result)
    except (AttributeError, TypeError) as error:
        return ToolMessage(call.id, call.name, [Text(f"The tool ran, but its result is malformed: {error}")], True)
    return ToolMessage(call.id, call.name, content, bool(result.is_error), details, bool(result.terminate))


def _bounded_content(result: ToolResult, rules: CallRules) -> list[Content]:
    chars_left, image_bytes_left = rules.max_result_chars, rules.max_result_image_bytes
    content: list[Content] = []
    for index, part in enumerate(result.content):
        if chars_left <= 0 or index == _MAX_PARTS:
            content.append(Text(f"\n[cut: {len(result.content) - index} more parts]"))
            break
        if not isinstance(part, Image):
            content.append(Text(well_formed(cut(part.text, chars_left))))
            chars_left -= len(part.text)
        elif (size := len(part.url) * 3 // 4) <= image_bytes_left:
            content.append(Image(well_formed(part.url)))
            image_bytes_left -= size
        else:
            content.append(Text(f"[cut: an image of {size} bytes]"))
    return content


def _bounded_details(result: ToolResult) -> object:
    if result.details is None:
        return None
    details = plain(result.details)
    size = len(msgspec.json.encode(details))
    return details if size <= _MAX_DETAILS_BYTES else f"[cut: details of {size} bytes]"
