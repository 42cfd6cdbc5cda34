"""From the description of a server to its bridge, or to an operator's login."""

import asyncio
import functools
from pathlib import Path

from mcp.client.oauth import OAuthError

from natter.agent.errors import NatterError
from natter.bus.connection import Connection
from natter.mcp import transports
from natter.mcp.bridge import Bridge, cause_of
from natter.mcp.oauth import Login, OpenUrl
from natter.mcp.servers import Server
from natter.mcp.upstream import Upstream

_LOGIN_S = 360


def bridge_for(connection: Connection, subject: str, server: Server, tokens: Path) -> Bridge:
    if not server.url:
        start = functools.partial(transports.stdio, server.command, server.env, server.cwd)
        return Bridge(connection, subject, start, takes_headers=False, allow=server.allows)
    login = Login(server, tokens)
    http = functools.partial(transports.streamable_http, server.url, server.headers, login.auth)
    sse = functools.partial(transports.sse, server.url, server.headers, login.auth)
    if server.transport == "sse":
        return Bridge(connection, subject, sse, first_mode="legacy", allow=server.allows)
    return Bridge(connection, subject, http, fallback=None if server.transport else sse, allow=server.allows)


async def log_in(server: Server, tokens: Path, *, only_if_asked: bool, open_url: OpenUrl | None = None) -> bool:
    """Has the operator log in with a browser, and keeps the tokens. Says whether there was a login."""
    login = Login(server, tokens)
    auth = login.interactive(open_url)

    async def try_server(connect: transports.Connect) -> None:
        mode = "legacy" if connect is transports.sse else "auto"
        upstream = Upstream(connect(server.url, server.headers, lambda: auth), mode, on_end=lambda: None)
        with transports.http_failures():
            async with upstream.client:
                await upstream.list_tools()

    try:
        async with asyncio.timeout(_LOGIN_S):
            if login.is_wanted:
                await auth.authorize()
            try:
                await try_server(transports.sse if server.transport == "sse" else transports.streamable_http)
            except Exception as error:
                if server.transport or not transports.may_be_sse(error):
                    raise
                await try_server(transports.sse)
            if not (login.has_happened or only_if_asked):
                await auth.authorize()
    except TimeoutError:
        raise NatterError(f"the login to {server.label} was not finished in {_LOGIN_S} s") from None
    except Exception as raised:
        first = transports.first_error(raised)
        cause = transports.login_failure(first) if isinstance(first, OAuthError) else cause_of(first)
        raise NatterError(f"the login to {server.label} failed: {cause}") from None
    return login.has_happened
