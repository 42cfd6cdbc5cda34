"""Small files, made on the spot."""

import base64
import io
import zlib

from PIL import Image


def pdf(*pages, trailer=b""):
    """Each page is its lines of text, or else the bytes of its content stream."""
    font = b"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = b" ".join(b"%d 0 R" % (3 + 2 * number) for number in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(pages))]
    for page in pages:
        if isinstance(page, str):
            page = b"BT /F 12 Tf 16 TL 60 780 Td %s ET" % " ".join(f"({one})'" for one in page.splitlines()).encode()
        stream = zlib.compress(page)
        objects += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Resources%s/Contents %d 0 R>>" % (font, len(objects) + 2),
            b"<</Filter/FlateDecode/Length %d>>stream\n%s\nendstream" % (len(stream), stream),
        ]
    data, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, one in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, one)
    end = b"trailer<</Size %d/Root 1 0 R%s>>\nstartxref\n%d\n%%%%EOF\n" % (len(objects) + 1, trailer, len(data))
    return data + table + end


def encrypted_pdf():
    keys = b"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<%s>/U<%s>>>/ID[<01><01>]" % (b"ab" * 32, b"cd" * 32)
    return pdf("Secret", trailer=keys)


def scanned_pdf():
    return saved(Image.new("RGB", (60, 80), "grey"), "PDF")


def photo(size, orientation=1, kind="JPEG"):
    """Red on the left, blue on the right."""
    picture, exif = Image.new("RGB", size, "blue"), Image.Exif()
    picture.paste("red", (0, 0, size[0] // 2, size[1]))
    exif[0x0112] = orientation
    return saved(picture, kind, exif=exif)


def saved(picture, kind, **options):
    picture.save(output := io.BytesIO(), kind, **options)
    return output.getvalue()


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
