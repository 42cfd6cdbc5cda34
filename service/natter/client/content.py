"""Turns text and images into the `content` of a message."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from natter.agent.errors import AgentError, BusError, NotSent
from natter.agent.messages import Image, image_type
from natter.agent.text import describe, new_id, well_formed
from natter.bus.jetstream import JetStream

ImageSource = bytes | str | os.PathLike[str]


async def build_content(js: JetStream, bucket: str, folder: str, text: str, images: Sequence[ImageSource]) -> object:
    """Images travel in the message while they fit in half of it, and through the Object Store beyond that."""
    text = well_formed(text)
    if not images:
        return text
    parts: list[object] = [{"type": "text", "text": text}] if text else []
    room = js.connection.max_payload // 2 - len(text.encode())
    for data in [await _read(source) for source in images]:
        if (encoded_size := len(data) * 4 // 3) <= room:
            room -= encoded_size
            parts.append({"type": "image_url", "image_url": {"url": Image.from_bytes(data).url}})
        else:
            parts.append({"type": "object", "name": await _upload(js, bucket, f"{folder}/{new_id()}", data)})
    return parts


async def _read(source: ImageSource) -> bytes:
    try:
        data = source if isinstance(source, bytes) else await asyncio.to_thread(Path(source).read_bytes)
    except (OSError, ValueError) as error:
        raise AgentError("invalid_message", f"cannot read the image: {describe(error)}") from None
    if image_type(data) is None:
        name = "the data" if isinstance(source, bytes) else os.fspath(source)
        raise AgentError("invalid_message", f"{name} is not a PNG, JPEG, GIF or WebP image")
    return data


async def _upload(js: JetStream, bucket: str, name: str, data: bytes) -> str:
    try:
        await js.put_object(bucket, name, data)
    except BusError as error:
        raise NotSent(f"cannot put an image of {len(data)} bytes into the Object Store {bucket}: {error}") from None
    return name
