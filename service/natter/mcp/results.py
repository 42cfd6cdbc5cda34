"""Translates between MCP's tool results and natter's."""

import base64
import urllib.parse
from typing import Any

import msgspec

from natter.agent.messages import Content, File, Image, Text, image_type
from natter.agent.text import decode_text, plain
from natter.agent.tool import ToolResult
from natter.mcp import wire
from natter.mcp.repeats import ContentBlocks, is_encoded_file, may_be_encoded, payloads, walk, without_base64

NEEDS_INPUT = "The tool asked for more input, which cannot be given here, so the call was not completed."

_FIELDS = {"content", "structuredContent", "isError", "resultType", "_meta"}
_MAX_FOUND_IMAGES = 8
_LONG_RESOURCE = 50_000  # as text it would be cut, so it becomes a file that is read in pages


def read_result(result: Any) -> ToolResult:
    """Whatever a server gave as its result, the model sees the data and sees a failure."""
    if not isinstance(result, dict) or (result and _FIELDS.isdisjoint(result)):
        result = {"content": None if result is None else [_as_text(result)]}
    kind = result.get("resultType") or "complete"
    if kind == "input_required":
        return ToolResult.error(f"{NEEDS_INPUT} {_questions(result)}".rstrip())
    if kind != "complete":
        return ToolResult.error(f"The tool gave a result of the unsupported type {kind!r}: outcome unknown.")
    blocks = result.get("content") or []
    content = _read_content(blocks if isinstance(blocks, list) else [blocks], result.get("structuredContent"))
    is_error, meta = result.get("isError") in (True, "true"), wire.as_object(result.get("_meta"))
    content = _separated(content) or [Text("The tool failed and gave no reason." if is_error else "(no output)")]
    usage, names = meta.get(wire.USAGE), meta.get(wire.ACTIVATE_TOOLS) or ()  # checked where Python tools' are
    if meta.get(wire.DEFERRED) is True and not is_error:
        return ToolResult(content, waits_for="result", timeout_s=meta.get(wire.TIMEOUT), usage=usage)
    return ToolResult(
        content, is_error, meta.get(wire.DETAILS), meta.get(wire.TERMINATE) is True, activate_tools=names, usage=usage
    )


def write_result(result: ToolResult) -> dict[str, Any]:
    written: dict[str, Any] = {"content": [_write_block(part) for part in result.content], "isError": result.is_error}
    if result.details is not None or result.terminate:
        written["_meta"] = {wire.DETAILS: result.details, wire.TERMINATE: result.terminate}
    if result.waits_for:
        written["_meta"] = {wire.DEFERRED: True, wire.TIMEOUT: result.timeout_s}
    for key, value in ((wire.USAGE, result.usage), (wire.ACTIVATE_TOOLS, result.activate_tools)):
        if value:
            written.setdefault("_meta", {})[key] = value
    return dict(plain(written))


def _read_content(blocks: list[Any], structured: Any) -> list[Content]:
    content = [_read_block(block) for block in blocks]
    if (
        structured is None
        and len(content) == 1
        and isinstance(content[0], Text)
        and not may_be_encoded(content[0].text)
    ):
        return content  # as most results are
    images = _images_in([structured, [part.text for part in content if isinstance(part, Text)]], but=content)
    if structured is not None and (rest := ContentBlocks(blocks).rest_of(structured)) is not None:
        content.append(Text(_as_text(rest)))
    content += images
    declared = set(payloads([blocks, structured]))
    return [Text(without_base64(part.text, declared)) if isinstance(part, Text) else part for part in content]


def _images_in(data: Any, but: list[Content]) -> list[Image]:
    """Those that a server gives only as a string, so that the model still sees them."""
    images: list[Image] = []
    for node in walk(data):
        if isinstance(node, str) and is_encoded_file(node) and (image := _image(node)):
            if image not in but and image not in images:
                images.append(image)
            if len(images) == _MAX_FOUND_IMAGES:
                break
    return images


def _read_block(block: Any) -> Content:
    match block:
        case {"type": "text", "text": text}:
            return Text(_as_text(text or ""))
        case {"type": "image", "data": str(data)}:
            return _image(data) or Text("[An image was left out: it is not a readable PNG, JPEG, GIF or WebP.]")
        case {"type": "audio"}:
            return Text(f"[Audio ({block.get('mimeType')}) was left out.]")
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            return _text_resource(text, resource)
        case {"type": "resource", "resource": {"blob": str(blob)} as resource}:
            return _image(blob) or _blob(blob, resource)
        case {"type": "resource_link", "uri": uri}:
            about = [str(block[key]) for key in ("name", "description", "mimeType") if block.get(key)]
            return Text(f"[Link to {uri}] {', '.join(about)}".rstrip())
    return Text(_as_text(block))


def _write_block(part: Content) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    head, _, data = part.url.partition(";base64,")
    if isinstance(part, File):
        held = {"blob": data, "mimeType": head.removeprefix("data:")} if data else {"text": part.text}
        return {"type": "resource", "resource": {"uri": f"file:///{urllib.parse.quote(part.filename)}", **held}}
    if head.startswith("data:") and data:
        return {"type": "image", "data": data, "mimeType": head.removeprefix("data:")}
    return {"type": "resource_link", "uri": part.url, "name": "image"}


def _image(encoded: str) -> Image | None:
    """Typed by its bytes, since a provider refuses an image whose declared type is wrong."""
    data = _from_base64(encoded.rpartition(";base64,")[2])
    return Image.from_bytes(data) if image_type(data) else None


def _blob(encoded: str, resource: dict[str, Any]) -> Content:
    data, uri, media_type = _from_base64(encoded), resource.get("uri"), str(resource.get("mimeType") or "binary")
    if media_type.startswith(("text/", "application/json")) or media_type.endswith(("json", "xml", "yaml")):
        return _text_resource(decode_text(data, "replace"), resource)
    if data.startswith(b"%PDF-") or _filename(resource).lower().endswith((".pdf", ".txt", ".md", ".csv", ".json")):
        return File.from_bytes(data, _filename(resource))
    return Text(f"[Resource {uri} ({media_type}, {len(data)} bytes) was left out.]")


def _text_resource(text: str, resource: dict[str, Any]) -> Content:
    if len(text) > _LONG_RESOURCE:
        return File(_filename(resource), text=text)
    return Text(f"[Resource {resource.get('uri')}]\n{text}")


def _filename(resource: dict[str, Any]) -> str:
    return urllib.parse.unquote(str(resource.get("uri") or "").partition("?")[0].rpartition("/")[2])


def _from_base64(encoded: str) -> bytes:
    try:
        return base64.b64decode(encoded + "==")
    except ValueError:
        return b""


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _separated(content: list[Content]) -> list[Content]:
    """Drops empty text, which providers refuse, and keeps neighbouring blocks on lines of their own."""
    runs: list[list[str] | Image | File] = []
    for part in content:
        if not isinstance(part, Text):
            runs.append(part)
        elif runs and isinstance(runs[-1], list):
            runs[-1].append(part.text)
        elif part.text.strip():
            runs.append([part.text])
    return [Text("\n".join(run)) if isinstance(run, list) else run for run in runs]


def _questions(result: dict[str, Any]) -> str:
    requests = wire.as_object(result.get("inputRequests")).values()
    messages = [wire.as_object(wire.as_object(request).get("params")).get("message") for request in requests]
    return " ".join([f"It asked: {message}" for message in messages if message])
