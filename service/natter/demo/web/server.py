"""Hands out the page's files. The chat itself goes from the browser straight to NATS."""

import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web

from natter.agent.errors import ConfigError
from natter.testing.nats_server import free_port

_PAGE = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@dataclass(frozen=True)
class Site:
    """The page and the WebSocket of its nats-server, both on loopback."""

    port: int = field(default_factory=free_port)
    websocket_port: int = field(default_factory=free_port)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def websocket_url(self) -> str:
        return f"ws://127.0.0.1:{self.websocket_port}"

    @property
    def nats_config(self) -> str:
        """Browsers let any site open a WebSocket to loopback, so the server has to check the origin."""
        origins = json.dumps([self.url, f"http://localhost:{self.port}"])
        return f"websocket {{ listen: 127.0.0.1:{self.websocket_port}, no_tls: true, allowed_origins: {origins} }}"


@contextlib.asynccontextmanager
async def serve_page(site: Site, prefix: str = "natter", agent: str | None = None) -> AsyncIterator[None]:
    """With the name of an `agent`, the page shows that in place of the wine shop's words."""
    config = {"servers": site.websocket_url, "prefix": prefix, "agent": agent}
    files, headers = _files() | {"/config.js": f"export default {json.dumps(config)};\n"}, _headers(site)

    async def get(request: web.Request) -> web.Response:
        path = "/index.html" if request.path == "/" else request.path
        if path not in files:
            raise web.HTTPNotFound
        return web.Response(text=files[path], content_type=_TYPES.get(Path(path).suffix, "text/plain"), headers=headers)

    app = web.Application()
    app.router.add_get("/{path:.*}", get)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, "127.0.0.1", site.port).start()
        except OSError as error:
            raise ConfigError(f"cannot serve the page at {site.url}: {error.strerror}") from None
        yield
    finally:
        await runner.cleanup()


def _files() -> dict[str, str]:
    """By URL path. They are read once, so that no request names a file on disk."""
    paths = [path for path in _PAGE.rglob("*") if path.suffix in (*_TYPES, ".txt")]
    return {f"/{path.relative_to(_PAGE).as_posix()}": path.read_text("utf-8") for path in paths}


def _headers(site: Site) -> dict[str, str]:
    policy = (
        f"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        f"connect-src {site.websocket_url}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    return {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
