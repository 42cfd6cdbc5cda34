"""`/metrics`, `/healthz` and `/readyz`."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from natter.agent.errors import ConfigError
from natter.runtime.config import HttpSettings

Probe = Callable[[], str | None]
"""What is wrong, or None."""


async def start_http(
    settings: HttpSettings, registry: CollectorRegistry, health: Probe, ready: Probe, key: str = "http.listen"
) -> web.AppRunner:
    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", _page(health)), web.get("/readyz", _page(ready))])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    host, port = settings.address
    try:
        await web.TCPSite(runner, host or None, port).start()
    except OSError as error:
        await runner.cleanup()
        raise ConfigError(f"{key}: cannot listen on {settings.listen}: {error.strerror}") from None
    return runner


def _page(probe: Probe) -> Handler:
    async def page(_: web.Request) -> web.Response:
        problem = probe()
        return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)

    return page
