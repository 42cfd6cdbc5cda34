"""Hands out the gateway's own pages. They hold no user's data, and call `/v1` as any other client does."""

import functools
import hashlib
import urllib.parse
from pathlib import Path
from typing import Any

import msgspec
from litestar import Request, Response, Router, get
from litestar.datastructures import State
from litestar.params import FromPath
from litestar.response import Redirect

from natter.gateways.http.errors import HttpError
from natter.gateways.http.settings import GatewaySettings

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}


def _page(settings: GatewaySettings, name: str, *, embeddable: bool = False) -> Response[bytes]:
    """The `index.html` of the folder `name`. Serve it from a path with one slash, as its links are relative."""
    headers = {"content-security-policy": _policy(settings, embeddable), "referrer-policy": "no-referrer"}
    return Response(_files()[f"/{name}/index.html"][0], media_type="text/html", headers=headers)


@get("/")
async def chat_page(state: State) -> Response[bytes]:
    if not state.gateway.settings.page.chat:
        raise HttpError("not_found", "there is no page here; gateway.page.chat = true serves one")
    return _page(state.gateway.settings, "chat", embeddable=True)


@get("/console")
async def console_page(request: Request[Any, Any, Any], state: State) -> Response[Any]:
    if request.scope["raw_path"].endswith(b"/"):
        return Redirect("../console")
    return _page(state.gateway.settings, "console")


@get("/web/config.json")
async def page_config(state: State) -> dict[str, Any]:
    settings: GatewaySettings = state.gateway.settings
    # Roles and groups are granted without being asked for, and a provider may refuse one as a scope.
    operators = [settings.operator_scope] if settings.scope_claim in ("scope", "scp") else []
    return msgspec.structs.asdict(settings.page) | {
        "console_scope": " ".join([settings.page.scope, *operators]),
        "development": settings.development,
        "issuer": settings.issuer,
        "user_claim": settings.user_claim,
        "allowed_origins": settings.allowed_origins,
        "keep_alive_s": settings.keep_alive_s,
        "file_bytes": state.gateway.limits.file_bytes,
    }


@get("/web/{path:path}")
async def page_file(request: Request[Any, Any, Any], path: FromPath[str]) -> Response[bytes]:
    if path not in _files() or path.endswith(".html"):  # a page goes out only with its policy
        raise HttpError("not_found", "there is no such file")
    data, tag = _files()[path]
    headers = {"etag": tag, "cache-control": "no-cache"}
    if request.headers.get("if-none-match") == tag:
        return Response(b"", status_code=304, headers=headers)
    return Response(data, media_type=_TYPES[Path(path).suffix], headers=headers)


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    """The bytes and ETag by URL path. They are read once, so that no request names a file on disk."""
    folder = Path(__file__).parent
    found = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.suffix in _TYPES}
    return {f"/{path.as_posix()}": (data, f'"{hashlib.sha256(data).hexdigest()}"') for path, data in found.items()}


def _policy(settings: GatewaySettings, embeddable: bool) -> str:
    issuer = urllib.parse.urlsplit(settings.issuer or "")
    login = [f"{issuer.scheme}://{issuer.netloc}", *settings.page.login_origins] if settings.page.client_id else []
    directives = [
        ["default-src", "'none'"],
        ["script-src", "'self'"],
        ["style-src", "'self'"],
        ["img-src", "'self'", "data:", "blob:"],
        ["connect-src", "'self'", *login],
        ["frame-ancestors", *(["'self'", *settings.allowed_origins] if embeddable else ["'none'"])],
        ["base-uri", "'none'"],
        ["form-action", "'none'"],
        ["require-trusted-types-for", "'script'"],
        ["trusted-types", "dompurify"],
    ]
    return "; ".join(map(" ".join, directives))


router = Router("/", route_handlers=[chat_page, console_page, page_config, page_file], include_in_schema=False)
