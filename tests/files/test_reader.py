import asyncio
import io
import random

import psutil
import pypdfium2
import pytest
from hypothesis import given, settings, strategies
from PIL import Image as Pillow

from natter import AgentError, File, Image
from natter.agent.messages import PAGE_CHARS
from natter.files.reader import FileReader, FileSettings
from tests.files.samples import encrypted_pdf, opened, pdf, photo, saved, scanned_pdf

ORDER = "wine;bottles\nCôtes du Rhône;6\n"
ENDLESS = pdf(b"BT /F 1 Tf " + b"(a) Tj " * 3_000_000 + b"ET")


async def read(data, name="a", keeps_pdfs=False, **limits):
    reader = FileReader(FileSettings(**limits), keeps_pdfs=keeps_pdfs)
    return (await reader.read("ann", [File.from_bytes(data, name)]))[0]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
async def test_text_reads_the_same_however_it_was_saved(encoding, newline):
    file = await read(ORDER.replace("\n", newline).encode(encoding), "order.csv")
    assert (file.text, file.url) == (ORDER, "")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("order.csv", ORDER.encode("cp1252"), "line 2 is not UTF-8"),
        ("order.csv", b" \n", "is empty"),
        ("order.csv", b"x" * 1001, "more than 1000 characters"),
        ("order.xlsx", b"PK\x03\x04\x00\x00\xff", "is not a PDF, a UTF-8 text"),
        ("menu.pdf", b"<html>Not found</html>", "is damaged"),
        ("menu.pdf", encrypted_pdf(), "is encrypted"),
        ("menu", scanned_pdf(), "is scanned"),
        ("label.jpg", photo((2400, 1200))[:-9000], "is a damaged image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_unusable_file_is_named_with_the_cause(name, data, cause):
    with pytest.raises(AgentError, match=f"the file '{name}'.*{cause}"):
        await read(data, name, max_chars=1000)


@pytest.mark.parametrize("direction", [b"1 0 0 1", b"0 1 -1 0", b"-1 0 0 -1", b"0 -1 1 0"])
async def test_lines_keep_their_order_and_their_ends_however_a_page_is_turned(direction):
    lines = b"BT /F 12 Tf 16 TL %s 300 400 Tm (Soup 12)' (3 oysters, Saint-)' (Vaast)' ET" % direction
    document = pypdfium2.PdfDocument(pdf(*[lines] * 4))
    for number, page in enumerate(document):
        page.set_rotation(number * 90)
    document.save(data := io.BytesIO())

    text = (await read(data.getvalue())).text

    assert text == "\n\n".join(f"[PDF page {number}]\nSoup 12\n3 oysters, Saint-\nVaast" for number in range(1, 5))


async def test_base64_is_read_in_either_alphabet_and_no_character_is_skipped():
    reader = FileReader(FileSettings())
    for encoded in ("Pz8/Pj4+\nIQ==", "Pz8_Pj4-IQ"):
        assert (await reader.read("ann", [File("a", f"data:text/plain;base64,{encoded}")]))[0].text == "???>>>!"
    with pytest.raises(AgentError, match="is not a base64"):
        await reader.read("ann", [File("a", "data:text/plain;base64,Pz8%2FPj4%2B")])


async def test_pdfs_are_kept_whole_while_the_message_has_room_even_if_scanned():
    reader = FileReader(FileSettings(whole_pdf_pages=2), keeps_pdfs=True)
    files = [File.from_bytes(data, "a.pdf") for data in (scanned_pdf(), pdf("Soup", ""))]
    scan, menu = await reader.read("ann", files)
    assert (scan.url, scan.pdf_pages, menu.url, menu.pdf_pages) == (files[0].url, 1, "", 0)
    assert menu.text.startswith("[PDF page 1]\nSoup\n\n[PDF page 2]\n(This page has no text.")


async def test_a_parser_is_stopped_at_its_limit_of_memory():
    with pytest.raises(AgentError, match="more than 128 MiB of memory"):
        await read(ENDLESS, memory_bytes=128 << 20)


async def test_a_slow_sender_holds_one_worker_and_leaves_none_behind():
    reader, before = FileReader(FileSettings(workers=2, memory_bytes=2 << 30)), psutil.Process().children()
    slow = [asyncio.create_task(reader.read("ann", [File.from_bytes(ENDLESS, "a")])) for _ in range(3)]
    (menu,) = await reader.read("bob", [File.from_bytes(pdf("Soup"), "menu.pdf")])
    assert "Soup" in menu.text and not any(task.done() for task in slow)
    for task in slow:
        task.cancel()
    await asyncio.wait(slow)
    with pytest.raises(AgentError, match=r"more than 0\.05 s"):
        await read(ENDLESS, timeout_s=0.05)
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize(
    ("size", "kind", "upright"), [((4000, 3000), "JPEG", (1500, 2000)), ((40, 30), "PNG", (30, 40))]
)
async def test_a_photo_is_scaled_and_turned_upright(size, kind, upright):
    scaled = opened((await read(photo(size, orientation=6, kind=kind))).url)
    assert (scaled.size, scaled.format, dict(scaled.getexif())) == (upright, kind, {})
    top, bottom = scaled.getpixel((5, 5)), scaled.getpixel((5, upright[1] - 5))
    assert top[0] > 200 > top[2] and bottom[2] > 200 > bottom[0]


async def test_a_photo_that_fits_is_untouched_and_one_with_too_many_bytes_is_packed():
    small = photo((400, 300))
    assert await read(small) == Image.from_bytes(small)
    noise = Pillow.frombytes("RGB", (1200, 1200), random.Random(0).randbytes(1200 * 1200 * 3))
    webp = saved(noise.crop((0, 0, 500, 500)), "WEBP")  # its header alone does not tell
    assert await read(webp) == Image.from_bytes(webp)
    packed = await read(saved(noise, "PNG", compress_level=0))
    assert len(packed.url) < 5_000_000 and opened(packed.url).size == (1200, 1200)


@settings(max_examples=30)
@given(strategies.lists(strategies.integers(0, 3 * PAGE_CHARS), max_size=8))
def test_pages_lose_nothing(lengths):
    file = File("a", text="\n".join("x" * length for length in lengths))
    pages = file.split()
    assert "".join(pages) == file.text and max(map(len, pages)) <= PAGE_CHARS and file.is_long == (len(pages) > 1)
