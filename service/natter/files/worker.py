"""A program that parses one file, in a process of its own, so that no file can stall or exhaust a replica.

It is run by its path and imports nothing of natter's, which keeps its start quick.
Arguments: `pdf` or `photo`, the limits of memory and time, and that task's own. The file comes on standard input.
"""

import contextlib
import io
import json
import math
import os
import statistics
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL import Image

PHOTO_FORMATS = ["JPEG", "PNG", "GIF", "WEBP"]
_LINE_END_HYPHENS = {0x2: "-\n", 0xFFFE: "-\n"}  # as PDFium marks them
REFUSED = 3
"""The exit status when standard output holds the cause instead of the result."""


class _Unusable(Exception):
    """Its text follows the file's name in a sentence."""


def pdf_pages(data: bytes, max_chars: int) -> bytes:
    """The text of each page, as a JSON list."""
    import pypdfium2 as pdfium

    pages: list[str] = []
    try:
        for page in pdfium.PdfDocument(data):
            with contextlib.closing(page):
                pages.append(_text_of(page).strip())
            if (max_chars := max_chars - len(pages[-1]) - 1) < 0:
                break  # the caller names the limit
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise _Unusable("is encrypted; send a copy without a password") from None
        raise _Unusable("is damaged, or is not a PDF") from None
    return json.dumps(pages).encode()


def _text_of(page: Any) -> str:
    """PDFium orders lines as the page is shown, so it is first turned until most of its text is upright."""
    import pypdfium2 as pdfium

    text = page.get_textpage()
    count = text.count_chars()
    angles = [pdfium.raw.FPDFText_GetCharAngle(text, index) for index in range(0, count, count // 50 + 1)]
    rotation = statistics.mode([round(-math.degrees(angle) / 90) % 4 * 90 for angle in angles] or [0])
    if rotation != page.get_rotation():
        page.set_rotation(rotation)
        text = page.get_textpage()
    # `get_text_bounded` knows all of Unicode, but runs sideways lines together.
    found: str = text.get_text_range() if rotation % 180 else text.get_text_bounded()
    return found.translate(_LINE_END_HYPHENS)


def fits(photo: "Image.Image", side: int) -> bool:
    """Whether it is upright and small enough, by its header alone."""
    from PIL import ExifTags, Image

    (exif := Image.Exif()).load(photo.info.get("exif", b""))
    return max(photo.size) <= side and exif.get(ExifTags.Base.Orientation) not in range(2, 9)


def scaled_photo(data: bytes, side: int, max_bytes: int) -> bytes:
    """Upright and within both limits. Nothing, if even its header cannot be read."""
    from PIL import Image, ImageOps

    Image.MAX_IMAGE_PIXELS = None  # the limit on memory stands in; a large JPEG is decoded at a fraction of its size
    try:
        source = Image.open(io.BytesIO(data), formats=PHOTO_FORMATS)
    except (OSError, ValueError):
        return b""
    try:
        if fits(source, side) and len(data) <= max_bytes:
            return data
        is_lossless, scale = source.format in ("PNG", "GIF"), min(1, side / max(source.size))
        source.draft(None, (max(1, int(source.width * scale)), max(1, int(source.height * scale))))
        ImageOps.exif_transpose(source, in_place=True)
    except (OSError, SyntaxError, ValueError):
        raise _Unusable("is a damaged image") from None
    photo: Image.Image = source
    if photo.mode == "I;16":  # a conversion would clip it to white
        photo = photo.point(lambda value: value / 256)
    photo = photo.convert("RGBA" if photo.has_transparency_data else "RGB")
    photo.info.clear()
    while True:
        photo.thumbnail((side, side))
        output = io.BytesIO()
        if is_lossless:
            photo.save(output, "PNG", compress_level=3)
        else:
            flat = Image.new("RGB", photo.size, "white")
            flat.paste(photo, mask=photo if photo.mode == "RGBA" else None)
            flat.save(output, "JPEG", quality=85)
        if output.tell() <= max_bytes:
            return output.getvalue()
        side, is_lossless = side if is_lossless else side * 3 // 4, False


def _limit_self(memory_bytes: int, seconds: int) -> None:
    """The limit on CPU time ends a worker whose replica has died."""
    if sys.platform != "win32":
        import resource

        os.nice(10)
        for kind, limit in (
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_CPU, seconds),
            (resource.RLIMIT_AS, memory_bytes),
        ):
            with contextlib.suppress(ValueError):  # it is lower already, or macOS does not have it
                resource.setrlimit(kind, (limit, limit))


def main() -> None:
    task, (memory_bytes, seconds, *limits) = sys.argv[1], map(int, sys.argv[2:])
    _limit_self(memory_bytes, seconds)
    data = sys.stdin.buffer.read()
    try:
        sys.stdout.buffer.write(pdf_pages(data, *limits) if task == "pdf" else scaled_photo(data, *limits))
    except _Unusable as cause:
        sys.stdout.buffer.write(str(cause).encode())
        sys.exit(REFUSED)


if __name__ == "__main__":
    main()
