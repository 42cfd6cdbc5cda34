"""The `[nats]` section, and the options of `nats.connect` that follow from it.

Files are checked at once, and read again for each connection, so that a rotated one needs no restart.
"""

import base64
import contextlib
import re
import ssl
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, field

from natter.agent.errors import ConfigError
from natter.agent.settings import HIDDEN, Count, Name, Section, Subject, masked_repr, read_secret
from natter.bus.connection import Connection
from natter.bus.links import Links, Plik

T = TypeVar("T")

Pattern = Annotated[str, Meta(pattern=r"\A(([^\s.*>]+|\*)\.)*([^\s.*>]+|\*|>)\Z")]
_SECRETS = ("nkey_seed", "token", "password")
_LOGINS = ("credentials_file", "nkey_seed", "nkey_seed_file", "token", "token_file", "password", "password_file")
_JWT = re.compile(r"^eyJ[\w-]+\.[\w-]+\.[\w-]+$", re.MULTILINE)
_USER_SEED = re.compile(r"^SU[A-Z2-7]{56}$", re.MULTILINE)


class NatsSettings(Section, frozen=True):
    url: Name | Annotated[list[Name], Meta(min_length=1)] = "nats://127.0.0.1:4222"
    prefix: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*\Z", max_length=64)] = "natter"
    stream_replicas: Annotated[int, Meta(ge=1, le=5)] = 1
    partitions: Annotated[int, Meta(ge=1, le=255)] = 16
    inbox_max_bytes: Count = 256 << 20
    reply_subjects: list[Pattern] = field(default_factory=lambda: ["_INBOX.>", "_R_.>"])
    inbox_subjects: list[Subject] = field(default_factory=list)
    file_servers: list[Annotated[str, Meta(pattern=r"\Ahttps?://[^/@]+")]] = field(default_factory=list)
    plik_url: Annotated[str, Meta(pattern=r"\Ahttps?://[^/@\s]+(/[^?#\s]*)?\Z")] | None = None
    plik_token_file: Name | None = None
    plik_ttl_s: Count = 86400
    mqtt_qos: Literal[0, 1] = 0

    credentials_file: Name | None = None
    nkey_seed: Name | None = None
    nkey_seed_file: Name | None = None
    token: Name | None = None
    token_file: Name | None = None
    user: Name | None = None
    password: Name | None = None
    password_file: Name | None = None
    inbox_prefix: Subject = "_INBOX"

    tls_ca_file: Name | None = None
    tls_cert_file: Name | None = None
    tls_key_file: Name | None = None
    tls_server_name: Name | None = None
    tls_first: bool = False

    jetstream_domain: Annotated[str, Meta(pattern=r"\A[^\s.*>\x00-\x1f\x7f]+\Z", max_length=255)] | None = None
    journal_max_bytes: Count | None = None
    stream_max_bytes: Count | None = None

    def __post_init__(self) -> None:
        if not all(map(_is_nats_url, self.urls)):
            raise ValueError("`url` must look like nats://host:4222 or tls://host:4222")
        if any(subject.startswith(f"{self.prefix}.") for subject in self.inbox_subjects):
            raise ValueError("`inbox_subjects` must lie outside the prefix")
        if len({url.startswith("ws") for url in self.urls}) > 1:
            raise ValueError("`url` cannot mix WebSocket servers with others")
        if self.tls_key_file and not self.tls_cert_file:
            raise ValueError("`tls_key_file` needs `tls_cert_file`")
        self._check_login()

    def __repr__(self) -> str:
        return masked_repr(self, *_SECRETS, url=[without_login(url) for url in self.urls])

    @property
    def urls(self) -> list[str]:
        listed = self.url.split(",") if isinstance(self.url, str) else self.url
        return [url.strip() if "://" in url else f"nats://{url.strip()}" for url in listed]

    def _check_login(self) -> None:
        given = [key for key in _LOGINS if getattr(self, key)]
        if len(given) > 1:
            raise ValueError(f"`{given[0]}` and `{given[1]}` cannot both be set")
        if given and any("@" in url for url in self.urls):
            raise ValueError(f"`{given[0]}` and a login in `url` cannot both be set")
        if bool(self.user) != bool(self.password or self.password_file):
            raise ValueError("`user` goes together with `password` or `password_file`")


def connect_options(settings: NatsSettings) -> dict[str, Any]:
    """Raises `ConfigError` for a file that cannot be used."""
    options = {"name": "natter", "inbox_prefix": settings.inbox_prefix, "jetstream_domain": settings.jetstream_domain}
    return options | login_options(settings) | tls_options(settings)


def links_of(settings: NatsSettings, max_bytes: int) -> Links:
    """Raises `ConfigError` for a file that cannot be used."""
    token = _secret(None, settings.plik_token_file, "nats.plik_token")
    plik = Plik(settings.plik_url, settings.plik_ttl_s, token) if settings.plik_url else None
    return Links(settings.file_servers, max_bytes, plik)


def without_login(url: str) -> str:
    return re.sub(r"(?<=://).*@", f"{HIDDEN}@", url)


async def connect(settings: NatsSettings) -> Connection:
    """For commands, which give up after a few seconds. The service waits for as long as it takes."""
    return await Connection.open(settings.urls, **connect_options(settings))


def _is_nats_url(url: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(url)
        if url.count("@") > parts.netloc.count("@"):  # a password with a bare `/`, part of which would be the host
            return False
        return parts.scheme in ("nats", "tls", "ws", "wss") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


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
