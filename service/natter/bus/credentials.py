"""Turns the credentials and certificates of `[nats]` into options of `Connection.connect`.

Files are checked at once, and read again for each connection, so that a rotated one needs no restart.
"""

import base64
import contextlib
import re
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from natter.agent.errors import ConfigError
from natter.agent.secrets import read_secret

if TYPE_CHECKING:
    from natter.bus.settings import NatsSettings

T = TypeVar("T")

_JWT = re.compile(r"^eyJ[\w-]+\.[\w-]+\.[\w-]+$", re.MULTILINE)
_USER_SEED = re.compile(r"^SU[A-Z2-7]{56}$", re.MULTILINE)


def login_options(settings: "NatsSettings") -> dict[str, Any]:
    if settings.credentials_file:
        return _jwt_options(settings.credentials_file)
    if settings.nkey_seed or settings.nkey_seed_file:
        return _nkey_options(settings)
    if settings.token or settings.token_file:
        return {"token": _secret(settings.token, settings.token_file, "nats.token")}
    if settings.user:
        return {"user": settings.user, "password": _secret(settings.password, settings.password_file, "nats.password")}
    return {}


def tls_options(settings: "NatsSettings") -> dict[str, Any]:
    """With any of the TLS keys, a server that offers no TLS is refused."""
    if not (settings.tls_ca_file or settings.tls_cert_file or settings.tls_server_name or settings.tls_first):
        return {}
    context = _RenewedContext(ssl.PROTOCOL_TLS_CLIENT)
    context.current = _rereading(lambda: _load_certificates(settings))
    context.server_name = settings.tls_server_name
    return {"tls": context, "tls_hostname": settings.tls_server_name, "tls_handshake_first": settings.tls_first}


class _RenewedContext(ssl.SSLContext):
    """nats-py keeps one context for good. This one leaves each handshake to a fresh one."""

    current: Callable[[], ssl.SSLContext]
    server_name: str | None

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        if self.server_name:  # over WebSocket, nats-py does not pass `tls_hostname` on
            kwargs["server_hostname"] = self.server_name
        return self.current().wrap_bio(*args, **kwargs)


def _load_certificates(settings: "NatsSettings") -> ssl.SSLContext:
    files = {key: getattr(settings, key) for key in ("tls_ca_file", "tls_cert_file", "tls_key_file")}
    for key, file in files.items():
        if file:
            read_secret(file, f"nats.{key}")  # OpenSSL would not say which of them it cannot read
    authority, certificate, private_key = (file and Path(file).expanduser() for file in files.values())
    try:
        context = ssl.create_default_context(cafile=authority)
    except OSError:
        raise ConfigError("nats.tls_ca_file: the file holds no PEM certificate") from None
    try:
        if certificate:
            context.load_cert_chain(certificate, private_key, password="")  # OpenSSL would ask on the terminal
    except OSError:
        raise ConfigError(
            "nats.tls_cert_file: expected a PEM certificate, with its unencrypted key there or in nats.tls_key_file"
        ) from None
    return context


def _nkey_options(settings: "NatsSettings") -> dict[str, Any]:
    import nkeys

    text = _secret(settings.nkey_seed, settings.nkey_seed_file, "nats.nkey_seed")
    key = "nats.nkey_seed" if settings.nkey_seed else "nats.nkey_seed_file"
    current = _rereading(lambda: _user_seed(text(), key).encode())
    return {
        "public_nkey": lambda: nkeys.from_seed(current()).public_key.decode(),
        "signature_cb": lambda nonce: base64.b64encode(nkeys.from_seed(current()).sign(nonce.encode())),
    }


def _jwt_options(file: str) -> dict[str, Any]:
    """nats-py's own reader never returns from a file that has no JWT."""
    import nkeys

    def read() -> tuple[str, str]:
        text = read_secret(file, "nats.credentials_file")
        if not (jwt := _JWT.search(text)):
            raise ConfigError("nats.credentials_file: the file holds no user JWT")
        return jwt[0], _user_seed(text, "nats.credentials_file")

    current = _rereading(read)
    return {
        "user_jwt_cb": lambda: current()[0].encode(),
        "signature_cb": lambda nonce: base64.b64encode(nkeys.from_seed(current()[1].encode()).sign(nonce.encode())),
    }


def _user_seed(text: str, key: str) -> str:
    if not (seed := _USER_SEED.search(text.strip())):
        raise ConfigError(f"{key}: found no user's NKey seed, which is 58 characters and starts with SU")
    return seed[0]


def _secret(value: str | None, file: str | None, key: str) -> Callable[[], str]:
    return _rereading(lambda: read_secret(file, f"{key}_file") if file else value or "")


def _rereading(read: Callable[[], T]) -> Callable[[], T]:
    """Raises now, and never later: a file may be caught in the middle of being replaced."""
    last = read()

    def current() -> T:
        nonlocal last
        with contextlib.suppress(ConfigError):
            last = read()
        return last

    return current
