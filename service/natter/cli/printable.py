"""Makes text from people, models and tools safe to show in a terminal."""

import re

# Control characters but for tab and line feed, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub("\ufffd", text.replace("\r", ""))


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def shortened(text: str, limit: int = 200) -> str:
    line = one_line(text)
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def image_note(url: str) -> str:
    """What stands for an image: its address, or only the type of one that is inline."""
    return f"[image: {url[:200].partition(';base64,')[0]}]"


def json_line(value: object) -> str:
    import msgspec

    return escaped(msgspec.json.encode(value).decode())


def escaped(json_text: str) -> str:
    """The same JSON value, spelt without what a terminal would act on."""
    return _UNSAFE.sub(lambda unsafe: f"\\u{ord(unsafe[0]):04x}", json_text)
