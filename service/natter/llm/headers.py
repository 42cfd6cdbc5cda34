"""Keeps what hooks give as headers from breaking the request."""

import re
from collections.abc import Mapping

from natter.agent.errors import ModelRejected

_NAME = re.compile(r"[A-Za-z0-9_.-]+")


def checked_headers(headers: Mapping[str, str]) -> Mapping[str, str]:
    if not all(_NAME.fullmatch(name) and value.isascii() and value.isprintable() for name, value in headers.items()):
        raise ModelRejected("an API key or a header for the model is not one line of ASCII")
    return headers
