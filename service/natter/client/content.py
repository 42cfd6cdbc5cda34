"""Turns text, images and files into the `content` of a message."""

import asyncio
import base64
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from natter.agent.errors import AgentError
from natter.agent.messages import File, Image, image_type
from natter.agent.text import describe, well_formed

ImageSource = bytes | str | os.PathLike[str]
FileSource = File | str | os.PathLike[str]


async def build_content(
    text: str,
    images: Sequence[ImageSource],
    files: Sequence[FileSource],
    max_payload: int,
    upload: Callable[[bytes], Awaitable[str]],
) -> object:
    """They travel in the message while they fit in half of it, and through the Object Store beyond that."""
    text = well_formed(text)
    if not (images or files):
        return text
    parts: list[object] = [{"type": "text", "text": text}] if text else []
    room = max_payload // 2 - len(text.encode())
    for data in [await _read(source) for source in images]:
        if (encoded_size := len(data) * 4 // 3) <= room:
            room -= encoded_size
            parts.append({"type": "image_url", "image_url": {"url": Image.from_bytes(data).url}})
        else:
            parts.append({"type": "object", "name": await upload(data)})
    for file in [await _open(source) for source in files]:
        if len(file.url) <= room:
            room -= len(file.url)
            parts.append({"type": "file", "file": {"filename": file.filename, "file_data": file.url}})
        else:
            name = await upload(base64.b64decode(file.url.partition(",")[2]))
            parts.append({"type": "object", "name": name, "filename": file.filename})
    return parts


async def _open(source: FileSource) -> File:
    try:
        file = source if isinstance(source, File) else await asyncio.to_thread(File.from_path, source)
    except (OSError, ValueError) as error:
        raise AgentError("invalid_message", f"cannot read the file: {describe(error)}") from None
    url = file.url or File.from_bytes(well_formed(file.text).encode(), "text.txt").url
    return File(well_formed(file.filename), url)


async def _read(source: ImageSource) -> bytes:
    try:
        data = source if isinstance(source, bytes) else await asyncio.to_thread(Path(source).read_bytes)
    except (OSError, ValueError) as error:
        raise AgentError("invalid_message", f"cannot read the image: {describe(error)}") from None
    if image_type(data) is None:
        name = "the data" if isinstance(source, bytes) else os.fspath(source)
        raise AgentError("invalid_message", f"{name} is not a PNG, JPEG, GIF or WebP image")
    return data
