"""An httpx transport for the POSTs to one URL, on aiohttp's connector.

The connector pools connections, resolves names and sees to TLS and proxies, and aiohttp parses the responses.
Its session is left out: redirects, cookies and middleware are not wanted here, and it cost a sixth of a turn.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator

import aiohttp
import httpx
import yarl
from aiohttp.connector import Connection

BROKEN = (httpx.TransportError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, aiohttp.EofStream, OSError)
"""What a request or its response's stream raises when the connection fails."""

_CONNECT_S = 15
_CONNECTING = aiohttp.ClientTimeout(connect=_CONNECT_S, sock_connect=_CONNECT_S)
_KEEP_ALIVE_S = 30
_READ_AHEAD_BYTES = 32 << 10


class PostTransport(httpx.AsyncBaseTransport):
    """It has no limit on connections, nor on the wait for a response: the caller has both."""

    def __init__(self, url: httpx.URL, trust: ssl.SSLContext, proxy: httpx.Proxy | None) -> None:
        self._url, self._trust, self._proxy = url, trust, proxy
        self._connector: aiohttp.TCPConnector | None = None
        login = proxy and proxy.auth and aiohttp.encode_basic_auth(*proxy.auth)
        # The connector would add the host after it has filed the first connection, and never find that one again.
        self._proxy_headers = {"Host": url.netloc.decode()} | ({"Proxy-Authorization": login} if login else {})
        # A proxy reads a plain request itself. For TLS the connector asks it for a tunnel.
        is_forwarded = proxy and url.scheme == "http"
        self._start = b"POST %s HTTP/1.1\r\n" % (str(url).encode() if is_forwarded else url.raw_path)
        if is_forwarded and login:
            self._start += f"Proxy-Authorization: {login}\r\n".encode()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        message = self._encode(request)
        connection = await self._connect()
        try:
            protocol, socket = connection.protocol, connection.transport
            if protocol is None or socket is None or socket.is_closing():
                raise aiohttp.ServerDisconnectedError
            protocol.set_response_params(read_until_eof=True, read_bufsize=_READ_AHEAD_BYTES)
            socket.write(message)
            head, body = await protocol.read()
            while head.code < 200:  # such as 103 Early Hints
                head, body = await protocol.read()
            return httpx.Response(head.code, headers=head.raw_headers, stream=_Body(body, connection))
        except BaseException:
            _hang_up(connection)
            raise

    async def aclose(self) -> None:
        connector, self._connector = self._connector, None
        if connector:
            await connector.close()

    def _encode(self, request: httpx.Request) -> bytes:
        lines = [b"%s: %s\r\n" % header for header in request.headers.raw]
        headers, body = b"".join(lines), request.read()
        if not headers.count(b"\r") == headers.count(b"\n") == len(lines):
            raise httpx.LocalProtocolError("a header holds a line break")
        return b"%s%sContent-Length: %d\r\n\r\n%s" % (self._start, headers, len(body), body)

    async def _connect(self) -> Connection:
        if not self._connector:
            self._connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
            self._route = self._new_route()
        try:
            return await self._connector.connect(self._route, [], _CONNECTING)
        except TimeoutError:
            raise httpx.ConnectTimeout(f"no connection to {self._url.host} within {_CONNECT_S} s") from None
        except aiohttp.ClientConnectorError as error:
            raise httpx.ConnectError(f"cannot connect to {error.host}:{error.port}: {error.os_error}") from None

    def _new_route(self) -> aiohttp.ClientRequest:
        """Never sent: it tells the connector where to connect, and how."""
        return aiohttp.ClientRequest(
            "POST",
            yarl.URL(str(self._url), encoded=True).origin(),
            loop=asyncio.get_running_loop(),
            ssl=self._trust,
            proxy=yarl.URL(str(self._proxy.url)) if self._proxy else None,
            proxy_headers=self._proxy_headers,
        )


class _Body(httpx.AsyncByteStream):
    def __init__(self, body: aiohttp.StreamReader, connection: Connection) -> None:
        self._body, self._connection = body, connection

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        body = self._body
        if body.exception() and body._buffer:
            return body._buffer.popleft()  # aiohttp would raise at once, and what came before the break would be lost
        if not (packet := await body.readany()):
            raise StopAsyncIteration
        return packet

    async def aclose(self) -> None:
        socket = self._connection.transport
        if self._body.at_eof() and socket and not socket.get_write_buffer_size():
            self._connection.release()
        else:
            _hang_up(self._connection)


def _hang_up(connection: Connection) -> None:
    # Closing alone would wait, for ever if need be, until the server has read the rest of the request.
    if (socket := connection.transport) and socket.get_write_buffer_size():
        socket.abort()
    connection.close()
