"""Images and files by reference: the journal has the bytes, and a session in memory only says where.

A reference is an `Image` or a `File` with a URL of natter's own.
What is said here of images holds for files, of which the first page stays in memory.
None is ever journaled, published or shown to users' code.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from natter.agent.events import MessageEnd, Reply
from natter.agent.messages import (
    AssistantMessage,
    Content,
    CustomMessage,
    File,
    Image,
    Message,
    Text,
    ToolMessage,
    UserMessage,
    size_of,
)
from natter.agent.state import CallFinished
from natter.session.entries import CustomMessageEntry, MessageEntry
from natter.session.journal import Journal, Replied
from natter.session.semaphores import ByteSemaphore

T = TypeVar("T")

_INLINE_CHARS = 8 << 10  # not worth a read
_REFERENCE = re.compile(r"natter-journal:(\d{1,19}):(\d{1,12}):([0-9a-f]{32})")
_LEFT_OUT = Text("[An older image was here. It was left out to keep the request small.]")
_MISSING = Text("[An image was here. It is no longer stored.]")
_HOLDS_CONTENT = frozenset([UserMessage, ToolMessage, CustomMessage, CustomMessageEntry, Reply])
_WRAPPED_FIELD: dict[type, str] = {
    MessageEntry: "message",
    MessageEnd: "message",
    CallFinished: "result",
    Replied: "reply",
}
_MAY_HOLD_IMAGES = _HOLDS_CONTENT | _WRAPPED_FIELD.keys()


class Reference(NamedTuple):
    """The image lies in the first record past `position` that has it. `size` is in characters."""

    position: int
    size: int
    digest: str


class ImageLimits:
    """What one request may hold in bytes of images, and all requests of a process in bytes of base64."""

    def __init__(self, request_bytes: int, total_bytes: int) -> None:
        self.request_chars = request_bytes * 4 // 3
        self._small_size = total_bytes // 16
        self._any, self._small = ByteSemaphore(total_bytes - total_bytes // 4), ByteSemaphore(total_bytes // 4)

    def hold(self, size: int) -> contextlib.AbstractAsyncContextManager[None]:
        """A quarter is kept for small requests, so that a single photo does not queue behind albums."""
        is_diverted = size <= self._small_size and not self._any.has_room(size)
        return (self._small if is_diverted else self._any).hold(size)


def images_in(value: Any) -> list[Image | File]:
    """Of a message, or of an item, event or reply that holds content."""
    if field := _WRAPPED_FIELD.get(type(value)):
        value = getattr(value, field)
    return [part for part in value.content if type(part) is not Text] if type(value) in _HOLDS_CONTENT else []


def references_in(value: Any) -> list[Reference]:
    """Those of its images that are references."""
    images = type(value) in _MAY_HOLD_IMAGES and images_in(value)
    return [found for image in images if (found := _reference(image))] if images else []


def stored_size(values: Iterable[object]) -> int:
    """How much reading their images would add."""
    return sum(found.size for value in values for found in references_in(value))


def by_reference(item: T, position: int, earlier: Callable[[], Iterable[Message]] = tuple) -> T:
    """The item, which lies past `position`, without its images' bytes; the same object if it has none.

    An image that is also in the `earlier` messages gets the same reference, so that equal results stay equal.
    """
    if not (images := images_in(item)) or not any(map(_is_large, images)):
        return item
    known = {found.digest: found.position for message in earlier() for found in references_in(message)}

    def refer(image: Image | File) -> Content:
        if not _is_large(image):
            return image
        digest = _digest(image)
        url = f"natter-journal:{known.get(digest, position)}:{size_of(image)}:{digest}"
        if isinstance(image, Image):
            return Image(url)
        pages = image.split()
        return replace(image, url=url, text=pages[0], _page_count=len(pages))

    return _map_images(item, refer)


async def read_images(journal: Journal, values: Sequence[T], unwritten: Iterable[object] = ()) -> list[T]:
    """The values with ordinary images. `unwritten` are items that the journal does not have yet."""
    wanted = sorted({found for value in values for found in references_in(value)})
    sizes, digests = {one.size for one in wanted}, {one.digest for one in wanted}
    images: dict[str, Content] = {}

    def collect(items: Iterable[object]) -> None:
        for image in (image for item in items for image in images_in(item)):
            if size_of(image) in sizes and (digest := _digest(image)) in digests:
                images[digest] = image

    collect(unwritten)
    for one in wanted:
        if one.digest not in images:
            async with contextlib.aclosing(journal.read(one.position)) as batches:
                async for _, items in batches:
                    collect(items)
                    del items  # its other images need not stay during the next read
                    if one.digest in images:
                        break

    def restore(image: Image | File) -> Content:
        return images.get(found.digest) or _without_bytes(image, _MISSING) if (found := _reference(image)) else image

    return [_map_images(value, restore) if references_in(value) else value for value in values]


def newest_images(messages: Sequence[Message], limit: int) -> list[Message]:
    """The messages with a note in place of each stored image that is too old for `limit`."""
    excess = _count_left_out(messages, limit)

    def leave_out(image: Image | File) -> Content:
        nonlocal excess
        if excess and _reference(image):
            excess -= 1
            return _without_bytes(image, _LEFT_OUT)
        return image

    return [_map_images(one, leave_out) if excess and references_in(one) else one for one in messages]


def _count_left_out(messages: Sequence[Message], limit: int) -> int:
    """Replays the history. At the limit, half is freed at once: requests then begin alike until it is reached again."""
    sizes: list[int] = []
    first = total = 0
    for unseen, last_count in _images_by_turn(messages):
        seen = len(sizes)
        sizes += unseen
        total += sum(unseen)
        if total > limit:
            while first < len(sizes) - last_count and total > (limit // 2 if first < seen else limit):
                total -= sizes[first]
                first += 1
    return first


def _images_by_turn(messages: Sequence[Message]) -> Iterator[tuple[list[int], int]]:
    """The sizes of the images that were new to each model call, and how many came in the last message with any."""
    sizes: list[int] = []
    last_count = 0
    for message in messages:
        if isinstance(message, AssistantMessage):
            if sizes:
                yield sizes, last_count
                sizes = []
        elif references := references_in(message):
            sizes += [one.size for one in references]
            last_count = len(references)
    if sizes:
        yield sizes, last_count


def _map_images(value: T, change: Callable[[Image | File], Content]) -> T:
    held: Any = value
    if field := _WRAPPED_FIELD.get(type(value)):
        value = replace(held, **{field: _map_images(getattr(held, field), change)})
    else:
        value = replace(held, content=[part if type(part) is Text else change(part) for part in held.content])
    return value


def _is_large(image: Image | File) -> bool:
    return len(image.url) > _INLINE_CHARS or (isinstance(image, File) and image.is_long)


def _without_bytes(image: Image | File, note: Text) -> Text:
    return image.as_text() if isinstance(image, File) else note


def _reference(image: Image | File) -> Reference | None:
    found = _REFERENCE.fullmatch(image.url)
    return Reference(int(found[1]), int(found[2]), found[3]) if found else None


def _digest(image: Image | File) -> str:
    data = image.url.encode() if isinstance(image, Image) else msgspec.json.encode(image)
    return hashlib.sha256(data).hexdigest()[:32]
