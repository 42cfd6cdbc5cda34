"""Turns attachments as they arrive into what is stored: a file's text, and photos that every provider takes."""

import asyncio
import base64
import functools
import hashlib
import importlib.util
import io
import math
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

from natter.agent.errors import AgentError
from natter.agent.messages import Content, File, Image, Text, image_type
from natter.agent.settings import Count, Seconds, Section
from natter.agent.text import decode_text, well_formed
from natter.files import worker

_MAX_FILES = 10
_MAX_NAME_CHARS = 200
_PHOTO_BYTES = 3_750_000  # 5 MB as base64, the lowest limit among providers
_WHOLE_PDF_BYTES = 10 << 20
_HEADER_CHARS = 128 << 10
_TEXT_SUFFIXES = (".txt", ".md", ".markdown", ".csv", ".tsv", ".json", ".jsonl")
_NO_TEXT = "(This page has no text. It may be blank, or a scan.)"
_WORKER_VARIABLES = ("PYTHON", "LD_LIBRARY_PATH", "HOME", "SYSTEMROOT")  # and none of the service's secrets


class FileSettings(Section, frozen=True):
    """The `[files]` section."""

    max_chars: Count = 5_000_000
    whole_pdf_pages: Annotated[int, Meta(ge=0, le=100)] = 20
    photo_side: Annotated[int, Meta(ge=0)] = 2000
    workers: Count = 4
    timeout_s: Seconds = 20
    memory_bytes: Annotated[int, Meta(ge=128 << 20)] = 512 << 20


class FileReader:
    """With `keeps_pdfs`, some model reads PDFs itself, so a short one is stored beside its text."""

    def __init__(self, settings: FileSettings, *, keeps_pdfs: bool = False, max_bytes: int = 20 << 20) -> None:
        self._settings, self._max_bytes = settings, max_bytes
        self._pdf_pages = settings.whole_pdf_pages if keeps_pdfs else 0
        self._workers = asyncio.Semaphore(settings.workers)
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def read(self, sender_id: str, content: Sequence[Content], *, notes: bool = False) -> list[Content]:
        """Raises `AgentError` for a part that cannot be used or, with `notes`, puts the cause in its place."""
        done: list[Content] = []
        for part in content:
            try:
                if isinstance(part, File) and not part.id:
                    part = await self._file(sender_id, part, [one for one in done if isinstance(one, File)])
                elif isinstance(part, Image):
                    part = await self._photo(sender_id, part, "the image") or part
            except AgentError as error:
                if not notes:
                    raise
                part = Text(f"[Left out: {error.message}.]")
            done.append(part)
        return done

    async def _file(self, sender_id: str, file: File, earlier: list[File]) -> File | Image:
        filename = " ".join(well_formed(file.filename).split())[-_MAX_NAME_CHARS:] or "unnamed"
        name, settings = f"the file {filename!r}", self._settings
        if len(earlier) == _MAX_FILES:
            raise AgentError("too_large", f"{name} is one more than the {_MAX_FILES} files that a message may have")
        data = await asyncio.to_thread(_decoded, file.url, name) if file.url else well_formed(file.text).encode()
        if len(data) > self._max_bytes:
            raise AgentError("too_large", f"{name} has {len(data)} bytes; the limit is {self._max_bytes}")
        if image_type(data):
            if photo := await self._photo(sender_id, Image.from_bytes(data), name):
                return photo
            raise AgentError("invalid_message", f"{name} is a damaged image")
        is_named_pdf = filename.lower().endswith(".pdf") or file.url.startswith("data:application/pdf")
        pages: list[str] = []
        if data.startswith(b"%PDF-") or (data and file.url and is_named_pdf):
            pages = await self._pdf(sender_id, data, name)
            text = "\n\n".join(f"[PDF page {number}]\n{page or _NO_TEXT}" for number, page in enumerate(pages, 1))
        else:
            text = await asyncio.to_thread(_text, data, name, _is_named_text(file))
        if len(text) > settings.max_chars:
            raise AgentError("too_large", f"{name} has more than {settings.max_chars} characters; send a part of it")
        room = self._pdf_pages - sum(one.pdf_pages for one in earlier)
        is_kept = 0 < len(pages) <= room and len(data) <= _WHOLE_PDF_BYTES
        if pages and not any(pages) and not is_kept:
            limit = f", and too large to show the model ({room} pages, {_WHOLE_PDF_BYTES >> 20} MiB)" if room else ""
            advice = "send its pages as photos, or a copy with text"
            raise AgentError("invalid_message", f"{name} is scanned or blank, with no text to read{limit}; {advice}")
        url = f"data:application/pdf;base64,{base64.b64encode(data).decode()}" if is_kept else ""
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        return File(filename, url, text, hashlib.sha256(data).hexdigest()[:8], len(pages) if is_kept else 0)

    async def _pdf(self, sender_id: str, data: bytes, name: str) -> list[str]:
        if not _is_installed("pypdfium2"):
            raise AgentError("invalid_message", f"{name} is a PDF, and natter is installed without its extra `files`")
        pages = await self._in_worker(sender_id, name, data, "pdf", self._settings.max_chars)
        return msgspec.json.decode(pages, type=list[str])

    async def _photo(self, sender_id: str, image: Image, name: str) -> Image | None:
        """None if its header cannot be read."""
        side = self._settings.photo_side
        if not (side and image.url.startswith("data:") and _is_installed("PIL")):
            return image
        fits = await asyncio.to_thread(_fits, image.url[:_HEADER_CHARS], side)
        if fits is None:
            return None
        if fits and len(image.url) * 3 // 4 <= _PHOTO_BYTES:
            return image
        data = await asyncio.to_thread(_decoded, image.url, name)
        scaled = await self._in_worker(sender_id, name, data, "photo", side, _PHOTO_BYTES)
        return Image.from_bytes(scaled) if scaled else None

    async def _in_worker(self, sender_id: str, name: str, data: bytes, task: str, *limits: int) -> bytes:
        """A sender has one worker at a time, so that their files never take them all."""
        settings = self._settings
        arguments = [task, *map(str, (settings.memory_bytes, math.ceil(settings.timeout_s) + 1, *limits))]
        async with self._turns.setdefault(sender_id, asyncio.Lock()), self._workers:
            try:
                async with asyncio.timeout(settings.timeout_s):
                    status, output = await _run_worker(arguments, data)
            except TimeoutError:
                raise AgentError("too_large", f"{name} takes more than {settings.timeout_s:g} s to read") from None
            except OSError as error:
                raise AgentError("busy", f"{name} cannot be read now: {error.strerror}") from None
        if status == worker.REFUSED:
            raise AgentError("invalid_message", f"{name} {output.decode()}")
        if status:
            memory = f"{settings.memory_bytes >> 20} MiB of memory"
            raise AgentError("too_large", f"{name} takes more than {memory} to read, or is damaged")
        return output


async def _run_worker(arguments: list[str], data: bytes) -> tuple[int | None, bytes]:
    process = await asyncio.create_subprocess_exec(
        *[sys.executable, "-P", worker.__file__, *arguments],
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        env={name: value for name, value in os.environ.items() if name.startswith(_WORKER_VARIABLES)},
    )
    try:
        output, _ = await process.communicate(data)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return process.returncode, output


@functools.cache
def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _decoded(url: str, name: str) -> bytes:
    head, separator, encoded = url.partition(";base64,")
    try:
        if not (head.startswith("data:") and separator):
            raise ValueError
        digits = "".join(encoded.split()).rstrip("=")
        return base64.b64decode(digits.replace("-", "+").replace("_", "/") + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise AgentError("invalid_message", f"{name} is not a base64 `data:` URL") from None


def _is_named_text(file: File) -> bool:
    return file.filename.lower().endswith(_TEXT_SUFFIXES) or file.url.startswith(
        ("data:text/", "data:application/json")
    )


def _text(data: bytes, name: str, is_named_text: bool) -> str:
    try:
        text = decode_text(data)
    except ValueError as error:
        kinds = "is not a PDF, a UTF-8 text such as Markdown, CSV or JSON, or a PNG, JPEG, GIF or WebP image"
        raise AgentError("invalid_message", f"{name}: {error}" if is_named_text else f"{name} {kinds}") from None
    if not text or text.isspace():
        raise AgentError("invalid_message", f"{name} is empty")
    return text


def _fits(url_start: str, side: int) -> bool | None:
    """Spares most photos a worker. None if the header makes no sense."""
    from PIL import Image as Pillow
    from PIL import UnidentifiedImageError

    encoded = url_start.partition(",")[2]
    try:
        data = base64.b64decode(encoded[: len(encoded) // 4 * 4])
        return worker.fits(Pillow.open(io.BytesIO(data), formats=worker.PHOTO_FORMATS), side)
    except UnidentifiedImageError:
        return None
    except Pillow.DecompressionBombError:
        return False
    except Exception:  # Pillow raises many kinds for a header that goes on past what it was given
        return False if len(url_start) == _HEADER_CHARS else None
