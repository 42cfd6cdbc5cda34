"""Finds a model's API key, and keeps secrets out of error messages."""

import contextlib
import os
import re
import time
from collections.abc import Iterable

from natter.agent.errors import ConfigError
from natter.agent.secrets import HIDDEN, read_secret
from natter.agent.text import cut

_REREAD_S = 5
_MIN_SECRET = 6
_ECHOED_KEY = re.compile(r"\bsk-[\w*.-]{8,}|\S*\*{4,}\S*|(?<=Bearer )\S{8,}")


class ApiKey:
    """The key in a file, which is read again as it may be rotated, or else the one in a variable."""

    def __init__(self, variable: str, file: str | None, section: str) -> None:
        self._file, self._section = file, section
        self._read_at = time.monotonic()
        self._key = self._read(file) if file else self._checked(os.environ.get(variable, ""), "api_key_env")

    def current(self) -> str:
        if self._file and time.monotonic() - self._read_at > _REREAD_S:
            self._read_at = time.monotonic()
            with contextlib.suppress(ConfigError):  # it may be caught in the middle of being replaced
                self._key = self._read(self._file)
        return self._key

    def _read(self, file: str) -> str:
        return self._checked(read_secret(file, f"{self._section}.api_key_file"), "api_key_file")

    def _checked(self, key: str, setting: str) -> str:
        key = key.strip()
        if not (key.isascii() and key.isprintable()):
            raise ConfigError(f"{self._section}.{setting}: the key must be one line of ASCII")
        return key


def redacted(message: str, secrets: Iterable[str]) -> str:
    """A short message without the secrets, nor the half-masked keys that providers quote back."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET:
            message = message.replace(secret, HIDDEN)
        elif secret:
            message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, message)
    return _ECHOED_KEY.sub(HIDDEN, cut(message, 600))
