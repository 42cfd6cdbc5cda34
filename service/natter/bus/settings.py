"""The `[nats]` and `[limits]` sections."""

import urllib.parse
from typing import Annotated, Any

from msgspec import Meta, field

from natter.agent.settings import Count, Name, Section, Subject
from natter.bus.connection import Connection

Pattern = Annotated[str, Meta(pattern=r"\A(([^\s.*>]+|\*)\.)*([^\s.*>]+|\*|>)\Z")]


class NatsSettings(Section, frozen=True):
    url: Name | Annotated[list[Name], Meta(min_length=1)] = "nats://127.0.0.1:4222"
    prefix: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*\Z", max_length=64)] = "natter"
    stream_replicas: Annotated[int, Meta(ge=1, le=5)] = 1
    partitions: Annotated[int, Meta(ge=1, le=255)] = 16
    inbox_max_bytes: Count = 256 << 20
    reply_subjects: list[Pattern] = field(default_factory=lambda: ["_INBOX.>"])
    inbox_subjects: list[Subject] = field(default_factory=list)
    file_servers: list[Annotated[str, Meta(pattern=r"\Ahttps?://[^/@]+")]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not all(map(_is_nats_url, self.urls)):
            raise ValueError("`url` must look like nats://host:4222 or tls://host:4222")
        if any(subject.startswith(f"{self.prefix}.") for subject in self.inbox_subjects):
            raise ValueError("`inbox_subjects` must lie outside the prefix")

    @property
    def urls(self) -> list[str]:
        listed = self.url.split(",") if isinstance(self.url, str) else self.url
        return [url.strip() if "://" in url else f"nats://{url.strip()}" for url in listed]


class Limits(Section, frozen=True):
    message_bytes: Count = 1 << 20
    file_bytes: Count = 20 << 20
    json_depth: Annotated[int, Meta(ge=4, le=100)] = 32
    messages_per_minute: Count = 100
    model_calls: Count = 256
    input_bytes: Count = 64 << 20


def connect_options(settings: NatsSettings) -> dict[str, Any]:
    return {"name": "natter"}


async def connect(settings: NatsSettings) -> Connection:
    """For commands, which give up after a few seconds. The service waits for as long as it takes."""
    return await Connection.open(settings.urls, **connect_options(settings))


def _is_nats_url(url: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(url)
        return parts.scheme in ("nats", "tls", "ws", "wss") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
