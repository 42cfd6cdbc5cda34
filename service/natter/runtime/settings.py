"""The `[session]`, `[http]` and `[log]` sections."""

from typing import Annotated, Literal

from msgspec import Meta

from natter.agent.settings import Count, Seconds, Section


class SessionSettings(Section, frozen=True):
    idle_timeout_s: Seconds = 3600
    cache_bytes: Count = 128 << 20
    retention_days: Annotated[float, Meta(gt=0, le=36500)] | None = None


class HttpSettings(Section, frozen=True):
    listen: str = "127.0.0.1:9464"

    def __post_init__(self) -> None:
        _, colon, port = self.listen.rpartition(":")
        if not (colon and port.isdecimal() and int(port) < 65536):
            raise ValueError("`listen` must be host:port")

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.listen.rpartition(":")
        return host.strip("[]"), int(port)


class LogSettings(Section, frozen=True):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["auto", "json", "console"] = "auto"
