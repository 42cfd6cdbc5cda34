"""A connection to NATS that a test can pull and plug in again."""

import asyncio
import contextlib
import urllib.parse


class Cable:
    """With `deaf` set, what the server sends is lost while what the client sends still arrives."""

    def __init__(self, nats_url):
        self.deaf = False
        self._port = urllib.parse.urlsplit(nats_url).port
        self._plugged = True
        self._writers = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"nats://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self.pull()
        self._server.close()

    def pull(self):
        self._plugged = False
        while self._writers:
            self._writers.pop().transport.abort()

    def plug(self):
        self._plugged, self.deaf = True, False

    async def _connect(self, from_client, to_client):
        with contextlib.closing(to_client):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
            with contextlib.closing(to_server):
                if self._plugged:
                    self._writers |= {to_client, to_server}
                    await asyncio.gather(self._copy(from_client, to_server), self._copy(from_server, to_client, True))

    async def _copy(self, reader, writer, to_client=False):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if not (to_client and self.deaf):
                    writer.write(data)
