"""The `[nats]` and `[limits]` sections."""

import re
import urllib.parse
from typing import Annotated, Any

from msgspec import Meta, field

from natter.agent.secrets import HIDDEN, masked_repr
from natter.agent.settings import Count, Name, Section, Subject
from natter.bus.connection import Connection
from natter.bus.credentials import login_options, tls_options

Pattern = Annotated[str, Meta(pattern=r"\A(([^\s.*>]+|\*)\.)*([^\s.*>]+|\*|>)\Z")]

_SECRETS = ("nkey_seed", "token", "password")
_LOGINS = ("credentials_file", "nkey_seed", "nkey_seed_file", "token", "token_file", "password", "password_file")


class NatsSettings(Section, frozen=True):
    url: Name | Annotated[list[Name], Meta(min_length=1)] = "nats://127.0.0.1:4222"
    prefix: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*\Z", max_length=64)] = "natter"
    stream_replicas: Annotated[int, Meta(ge=1, le=5)] = 1
    partitions: Annotated[int, Meta(ge=1, le=255)] = 16
    inbox_max_bytes: Count = 256 << 20
    reply_subjects: list[Pattern] = field(default_factory=lambda: ["_INBOX.>", "_R_.>"])
    inbox_subjects: list[Subject] = field(default_factory=list)
    file_servers: list[Annotated[str, Meta(pattern=r"\Ahttps?://[^/@]+")]] = field(default_factory=list)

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


class Limits(Section, frozen=True):
    message_bytes: Count = 1 << 20
    file_bytes: Count = 20 << 20
    json_depth: Annotated[int, Meta(ge=4, le=100)] = 32
    messages_per_minute: Count = 100
    model_calls: Count = 256
    input_bytes: Count = 64 << 20
    session_loads: Count = 32
    running_bytes: Count = 128 << 20
    request_image_bytes: Count = 20 << 20
    image_bytes: Count = 80 << 20


def connect_options(settings: NatsSettings) -> dict[str, Any]:
    """Raises `ConfigError` for a file that cannot be used."""
    options = {"name": "natter", "inbox_prefix": settings.inbox_prefix, "jetstream_domain": settings.jetstream_domain}
    return options | login_options(settings) | tls_options(settings)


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
