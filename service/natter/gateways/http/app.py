"""The ASGI application: which routes there are, who may call them, and what every request passes through."""

import re
import time
import urllib.parse
from typing import Any

from litestar import Litestar, MediaType, Request, Response, Router, get
from litestar.config.cors import CORSConfig
from litestar.connection import ASGIConnection
from litestar.datastructures import Headers, State
from litestar.di import Provide
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme
from litestar.types import ASGIApp, Message, Receive, Scope, Send

from natter.agent.settings import is_loopback
from natter.gateways.http import admin, threads, web
from natter.gateways.http.errors import HttpError, error_response
from natter.gateways.http.gateway import Caller, Gateway
from natter.gateways.http.sdks import ag_ui, ai_sdk
from natter.gateways.http.traces import RequestTrace, trace_headers
from natter.protocol.subjects import TRACE_HEADERS
from natter.version import __version__

_REQUEST_HEADERS = [
    "authorization",
    "content-type",
    "last-event-id",
    "prefer",
    "cache-control",
    "user-agent",
    *TRACE_HEADERS,
]
_RESPONSE_HEADERS = {b"cache-control": b"no-store", b"x-content-type-options": b"nosniff"}
Connection = ASGIConnection[Any, Any, Any, Any]


def create_app(gateway: Gateway) -> ASGIApp:
    operators = Router("/admin", route_handlers=[admin.router], guards=[_require_operator])
    users = Router(
        "/v1",
        route_handlers=[threads.router, ai_sdk.router, ag_ui.router, operators],
        middleware=[_logging_in],
        dependencies={"caller": Provide(_caller)},
        security=[{"bearer": []}],
    )
    app = Litestar(
        [users, healthz, readyz, web.router],  # only `users` asks for a login
        state=State({"gateway": gateway}),
        guards=[_check_site] if gateway.settings.development else [],
        middleware=[_decoding_path],
        exception_handlers={Exception: error_response},
        request_max_body_size=gateway.limits.message_bytes,
        cors_config=CORSConfig(
            allow_origins=gateway.settings.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=_REQUEST_HEADERS,
        ),
        openapi_config=OpenAPIConfig(
            "natter",
            __version__,
            use_handler_docstrings=True,
            components=Components(security_schemes={"bearer": SecurityScheme("http", scheme="bearer")}),
            path="/openapi.json",
            render_plugins=[JsonRenderPlugin(path="/", media_type=MediaType.JSON)],
        ),
        logging_config=None,
        debug=False,
    )
    return _observed(app, gateway)


@get("/healthz", media_type=MediaType.TEXT)
async def healthz() -> str:
    """Answers while the process runs."""
    return "ok\n"


@get("/readyz", media_type=MediaType.TEXT)
async def readyz(state: State) -> Response[str]:
    """503 with the reason, while the gateway lacks NATS or the login provider's keys, or is stopping."""
    problem = state.gateway.why_not_ready()
    return Response(f"{problem or 'ok'}\n", status_code=503 if problem else 200)


def _logging_in(app: ASGIApp) -> ASGIApp:
    async def log_in(scope: Scope, receive: Receive, send: Send) -> None:
        gateway: Gateway = scope["litestar_app"].state.gateway
        user = await gateway.login.user(Headers.from_scope(scope).get("authorization", ""))
        with gateway.serving(user, scope["state"]["trace"].headers) as scope["user"]:
            await app(scope, receive, send)

    return log_in


async def _require_operator(connection: Connection, _: object) -> None:
    if not connection.user.user.is_operator:
        scope = connection.user.gateway.settings.operator_scope
        raise HttpError("forbidden", f"this needs a token with the scope {scope}")


async def _caller(request: Request[Caller, Any, Any]) -> Caller:
    return request.user


async def _check_site(connection: Connection, _: object) -> None:
    """With no login, any page in the developer's browser could call, under a name that it has pointed at loopback."""
    host, origin = connection.headers.get("host", ""), connection.headers.get("origin")
    if not is_loopback(re.sub(r":[0-9]+$", "", host).strip("[]").lower()):
        raise HttpError("forbidden", "in development mode the gateway answers only as localhost or a loopback address")
    if origin not in (None, f"http://{host}", *connection.app.state.gateway.settings.allowed_origins):
        raise HttpError("forbidden", "the page's origin is not in gateway.allowed_origins")


def _decoding_path(app: ASGIApp) -> ASGIApp:
    """Routes match the path as it was sent, so that an ID may hold an encoded slash. This decodes the IDs."""

    async def decode(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            scope["path_params"] = {
                name: urllib.parse.unquote(value, errors="strict") if isinstance(value, str) else value
                for name, value in scope["path_params"].items()
            }
        except UnicodeDecodeError:
            raise HttpError("invalid_message", "the path is not UTF-8") from None
        await app(scope, receive, send)

    return decode


def _observed(app: ASGIApp, gateway: Gateway) -> ASGIApp:
    """Around all of Litestar, so that it also sees the responses that no route gave."""

    async def observe(scope: Scope, receive: Receive, send: Send) -> None:
        began, scope["path"] = time.monotonic(), scope["raw_path"].decode("latin-1")
        start_trace = gateway.start_trace if scope["path"].startswith("/v1/") else RequestTrace
        trace = scope["state"]["trace"] = start_trace(trace_headers(scope["headers"]))

        async def send_observed(message: Message) -> None:
            if message["type"] == "http.response.start":
                given = list(message["headers"])
                message["headers"] = [*given, *(one for one in _RESPONSE_HEADERS.items() if one[0] not in dict(given))]
                route = scope.get("path_template") or "other"
                method = "other" if route == "other" else str(scope.get("method"))
                trace.responded(method, route, message["status"])
                gateway.metrics.requests.labels(route, method, message["status"]).inc()
                gateway.metrics.response_seconds.labels(route).observe(time.monotonic() - began)
            await send(message)

        try:
            await app(scope, receive, send_observed)
        finally:
            trace.end()

    return observe
