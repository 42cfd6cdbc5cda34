"""Runs the HTTP gateway, as a process or inside another program. Needs the extra `gateway`."""

import asyncio
import contextlib
import math
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass

import structlog

from natter.agent.settings import split_address
from natter.bus.connection import Connection
from natter.bus.settings import connect_options
from natter.client.admin import Admin
from natter.client.client import Client
from natter.gateways.http.gateway import Gateway
from natter.gateways.http.server import listening
from natter.runtime.config import GatewayConfig, HttpSettings
from natter.runtime.observability.http import start_http
from natter.runtime.observability.tracing import load_tracing

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class RunningGateway:
    gateway: Gateway
    url: str

    async def ready(self) -> None:
        """Waits for as long as NATS or the login provider's keys are missing."""
        while self.gateway.why_not_ready():
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def running_gateway(config: GatewayConfig) -> AsyncIterator[RunningGateway]:
    """Listens at once, and connects to NATS meanwhile."""
    connection, options = Connection(), connect_options(config.nats)
    client = Client(None, connection, prefix=config.nats.prefix, timeout_s=math.inf)

    async def connect() -> None:
        await connection.connect(config.nats.urls, **options)
        await client.connect()

    def is_connected() -> bool:
        return connecting.done() and connection.is_connected

    async with contextlib.AsyncExitStack() as stack:
        tracing = load_tracing(config.tracing)
        stack.push_async_callback(tracing.aclose)
        admin = Admin(connection, config.nats.prefix)
        gateway = Gateway(config.gateway, config.limits, client, admin, is_connected, tracing.request)
        stack.push_async_callback(connection.close)
        connecting = asyncio.create_task(connect())
        stack.callback(connecting.cancel)
        if address := config.gateway.metrics_listen:
            registry, ready = gateway.metrics.registry, gateway.why_not_ready
            metrics = await start_http(HttpSettings(address), registry, lambda: None, ready, "gateway.metrics_listen")
            stack.push_async_callback(metrics.cleanup)
        port = await stack.enter_async_context(listening(gateway))
        host, _ = split_address(config.gateway.listen, "listen")
        yield RunningGateway(gateway, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")


async def serve_gateway(config: GatewayConfig) -> None:
    """Until SIGTERM or SIGINT."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running_gateway(config) as running:
        log.info("gateway_started", url=running.url, development=config.gateway.development)
        await stop.wait()
    log.info("gateway_stopped")
