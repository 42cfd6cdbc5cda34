"""Serves the gateway with uvicorn, inside an event loop that someone else runs."""

import asyncio
import contextlib
import math
import socket
from collections.abc import AsyncIterator, Iterator

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from natter.agent.errors import ConfigError
from natter.agent.settings import split_address
from natter.gateways.http.app import create_app
from natter.gateways.http.gateway import Gateway

_MAX_HEAD_BYTES = 64 << 10
_IDLE_S = 75  # longer than the minute for which load balancers keep a connection, so that they close it first


@contextlib.asynccontextmanager
async def listening(gateway: Gateway) -> AsyncIterator[int]:
    """Yields the port. On leaving, streams are ended, and other requests get `shutdown_s` to finish."""
    config = uvicorn.Config(
        create_app(gateway),
        http=_protocol_with_timeouts(gateway),
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        h11_max_incomplete_event_size=_MAX_HEAD_BYTES,
        timeout_keep_alive=_IDLE_S,
        timeout_graceful_shutdown=math.ceil(gateway.settings.shutdown_s),
    )
    with _listen(gateway.settings.listen) as listener:
        server = _Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        refreshing = asyncio.create_task(gateway.login.keep_fresh())
        try:
            yield listener.getsockname()[1]
        finally:
            refreshing.cancel()
            gateway.stop()
            server.should_exit = True
            await serving


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are for whoever runs the loop


def _listen(address: str) -> socket.socket:
    host, port = split_address(address, "listen")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"gateway.listen: cannot listen on {address}: {error.strerror}") from None


def _protocol_with_timeouts(gateway: Gateway) -> type[asyncio.Protocol]:
    class TimeoutProtocol(H11Protocol):
        """Drops a client that is slow to send a request or to read. uvicorn would wait for ever for both."""

        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            # asyncio sets this only on sockets that it has made itself.
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._set_timer(True)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._set_timer(False)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._set_timer(self.flow.write_paused or self.conn.their_state in (h11.IDLE, h11.SEND_BODY))

        def pause_writing(self) -> None:
            super().pause_writing()
            self._set_timer(True)

        def resume_writing(self) -> None:
            super().resume_writing()
            self._set_timer(self.transport.is_closing() or self.conn.their_state is h11.SEND_BODY)

        def on_response_complete(self) -> None:
            super().on_response_complete()
            if self.transport.get_write_buffer_size() or self.conn.their_state is h11.SEND_BODY:
                self._set_timer(True)

        def _set_timer(self, is_clients_turn: bool) -> None:
            if is_clients_turn:
                self._timer = self._timer or self.loop.call_later(gateway.settings.client_timeout_s, self._drop)
            elif self._timer:
                self._timer.cancel()
                self._timer = None

        def _drop(self) -> None:
            gateway.metrics.slow_clients.inc()
            self.transport.abort()

    return TimeoutProtocol
