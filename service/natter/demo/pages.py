"""The gateway that `natter demo --web` and `natter dev` run, for its pages. Needs the extra `gateway`."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from msgspec.structs import replace

from natter.bus.settings import NatsSettings
from natter.gateways.http.settings import GatewaySettings, PageSettings
from natter.runtime.config import Config, GatewayConfig, LogSettings
from natter.runtime.gateway import running_gateway
from natter.runtime.observability.logs import configure_logging

_WINE_SHOP = PageSettings(
    title="The wine shop",
    greeting="What are you pouring tonight?",
    suggestions=["A red under 30?", "A white for grilled fish?", "Reserve two bottles of the Salt Ladder."],
)


@contextlib.asynccontextmanager
async def serving_pages(nats_url: str, log: Path, config: Config | None = None, port: int = 0) -> AsyncIterator[str]:
    """Yields the address. It is on loopback with no login, whatever `config` says. With none, it is the wine shop's.

    From here on the process writes to `log`, since the console's audit lines would fill the terminal.
    """
    configure_logging(LogSettings(level="error"), log.open("a"))
    config = config or Config(gateway=GatewaySettings(page=_WINE_SHOP))
    page = replace(config.gateway.page, chat=True, client_id=None)
    if page.title == PageSettings().title:
        page = replace(page, title=config.agent.name)
    gateway = GatewaySettings(
        f"127.0.0.1:{port}", development=True, allowed_origins=config.gateway.allowed_origins, page=page, shutdown_s=1
    )
    nats = NatsSettings(url=nats_url, prefix=config.nats.prefix)
    async with running_gateway(GatewayConfig(nats, gateway, config.limits)) as running:
        await running.ready()
        yield running.url
