"""Makes what a tool server has to say fit in one NATS message."""

from typing import Any

import msgspec

from natter.agent.messages import Image, Text
from natter.agent.text import cut
from natter.agent.tool import ToolResult
from natter.mcp.results import read_result, write_result


def size_of(value: Any) -> int:
    return len(msgspec.json.encode(value))


def fit_result(result: dict[str, Any], limit: int) -> dict[str, Any]:
    """The result in at most `limit` bytes: without repeated data, then without its largest images, then cut."""
    read = read_result(result)
    content = list(read.content)

    def written() -> dict[str, Any]:
        return write_result(ToolResult(content, read.is_error, terminate=read.terminate))

    images = sorted([part for part in content if isinstance(part, Image)], key=lambda image: len(image.url))
    excess = size_of(written()) - limit
    while images and excess > 0:
        image = images.pop()
        content[content.index(image)] = note = _left_out(image)
        excess -= len(image.url) - size_of(note) - 20
    if size_of(written()) <= limit:
        return written()
    text = "\n".join([(part if isinstance(part, Text) else _left_out(part)).text for part in content])
    keep = len(text)
    while keep and (size := size_of(written())) > limit:
        keep = int(keep * limit / size * 0.95)
        content = [Text(cut(text, keep))]
    return written()


def fit_page(tools: list[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    """As many of the first tools as fit."""
    for count, tool in enumerate(tools):
        if (limit := limit - size_of(tool) - 1) < 0:
            return tools[:count]
    return tools


def _left_out(image: Image) -> Text:
    return Text(f"[An image of about {len(image.url) * 3 // 4} bytes was left out: too large for one NATS message.]")
