"""Content that an input only points to: objects in the files bucket, and links to listed file servers."""

import base64
import contextlib

import msgspec
from msgspec import Struct

from natter.agent.errors import AgentError
from natter.agent.messages import Content, File, Image, Text, image_type
from natter.agent.text import cut
from natter.bus.jetstream import JetStream, with_retries
from natter.bus.links import Links
from natter.protocol.envelopes import payload_part, user_message
from natter.protocol.inputs import Link, ObjectName, Part
from natter.protocol.parser import message_parts
from natter.protocol.subjects import Names
from natter.session.semaphores import GrowingShares

_IN_MEMORY_BYTES = 16 << 20
_STALL_S = 60


class _Object(Struct):
    nuid: str
    size: int = 0
    deleted: bool = False


class Files:
    """Objects are read straight from their stream: nats-py's reader can hang, and follows links to other names."""

    def __init__(self, js: JetStream, names: Names, file_servers: list[str], max_bytes: int) -> None:
        self._js, self._bucket, self._links, self._max_bytes = js, names.files_bucket, Links(file_servers), max_bytes
        self._stream = f"OBJ_{self._bucket}"
        self._shares = GrowingShares(_IN_MEMORY_BYTES, _STALL_S)

    async def resolve(self, parts: list[Part], holder: object = None) -> list[Content]:
        """Raises `AgentError` to refuse the input. `max_bytes` is for all its files together.

        What is read counts against the memory for all senders' files, until `release(holder)`.
        """
        try:
            return await self._resolve(parts, holder)
        finally:
            self._shares.release(None)

    async def _resolve(self, parts: list[Part], holder: object) -> list[Content]:
        content: list[Content] = []
        room = self._max_bytes
        for part in parts:
            if isinstance(part, Text | Image | File):
                content.append(part)
                continue
            if isinstance(part, ObjectName):
                data = await self._read(part, room, holder)
            else:
                data = await self._fetch(part.url, room, holder)
            room -= len(data)
            try:
                content += _content(part, data, alone=len(parts) == 1)
            except ValueError as error:
                raise AgentError("invalid_message", f"a file cannot be used: {cut(str(error), 500)}") from None
        return content

    def release(self, holder: object) -> None:
        """The content that was read for this holder is in the journal, or is not wanted any more."""
        self._shares.release(holder)

    async def erase(self, folder: str, *, nested: bool = True) -> None:
        """`folder` is a sender's token, or that and a thread's with a slash between."""
        owned = f"{folder}/".encode()
        for subject in await with_retries(self._js.subjects, self._stream, f"$O.{self._bucket}.M.>"):
            if (name := _object_name(subject)).startswith(owned) and (nested or b"/" not in name[len(owned) :]):
                if found := await self._find(subject):
                    await with_retries(self._js.purge, self._stream, self._chunks(found))
                await with_retries(self._js.purge, self._stream, subject)

    async def _read(self, part: ObjectName, room: int, holder: object) -> bytes:
        name = part.name
        encoded = base64.urlsafe_b64encode(name.encode()).decode()
        found = await self._find(f"$O.{self._bucket}.M.{encoded}") if len(encoded) < 3000 else None
        if found is None or found.deleted:
            raise AgentError("not_found", f"there is no object {cut(name, 200)!r} in {self._bucket}")
        self._check_size(found.size, room, f"the file {cut(_filename(part), 200)!r}")
        await self._shares.grow(holder, max(0, found.size))
        data, after = bytearray(), 0
        while len(data) < found.size:
            chunk = await with_retries(self._js.next, self._stream, self._chunks(found), after)
            if chunk is None or not chunk.data:
                raise AgentError("not_found", f"the object {cut(name, 200)!r} is incomplete")
            data += chunk.data
            after = chunk.seq
        return bytes(data)

    async def _find(self, subject: str) -> _Object | None:
        stored = await with_retries(self._js.last, self._stream, subject)
        with contextlib.suppress(ValueError):
            found = msgspec.json.decode(stored.data if stored else b"", type=_Object)
            return found if found.nuid.isalnum() else None  # a wildcard would reach others' chunks
        return None

    def _chunks(self, found: _Object) -> str:
        return f"$O.{self._bucket}.C.{found.nuid}"

    async def _fetch(self, url: str, room: int, holder: object) -> bytes:
        async def make_room(size: int, added: int) -> None:
            self._check_size(size, room, "a link")
            await self._shares.grow(holder, added)

        await self._shares.grow(holder, 0)
        return await self._links.fetch(url, make_room)

    def _check_size(self, size: int, room: int, what: str) -> None:
        if size > room:
            limit = f"the files of one message may have {self._max_bytes} bytes in all"
            raise AgentError("too_large", f"{what} is too large: {limit}")


def _filename(part: ObjectName) -> str:
    return part.filename or part.name.rpartition("/")[2]


def _content(part: ObjectName | Link, data: bytes, *, alone: bool) -> list[Content]:
    if isinstance(part, ObjectName):
        return [Image.from_bytes(data) if image_type(data) else File.from_bytes(data, _filename(part))]
    if part.payload_type == "dictionary" and alone:
        content = message_parts(user_message(data))
    else:
        content = [payload_part(part.payload_type, data)]
    inline = [one for one in content if isinstance(one, Image | File) or (isinstance(one, Text) and one.text.strip())]
    if not inline or len(inline) < len(content):
        raise ValueError("it is empty, or points to further files")
    return inline


def _object_name(subject: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(subject.rpartition(".")[2] + "==")
    except ValueError:
        return b""
