"""The `[gateway]` section."""

import urllib.parse
from typing import Annotated, Literal, get_args

from msgspec import Meta, field

from natter.agent.settings import Count, Name, Seconds, Section, is_loopback, split_address

# None has a shared secret, so no public key can be passed off as one.
Algorithm = Literal["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]


class PageSettings(Section, frozen=True):
    """`[gateway.page]`: what the gateway's own pages show, and how they sign in."""

    chat: bool = False
    title: Name = "natter"
    greeting: str = "How can I help?"
    suggestions: list[str] = field(default_factory=list)
    client_id: Name | None = None
    scope: str = "openid"
    login_parameters: dict[str, str] = field(default_factory=dict)
    login_origins: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not all(map(_is_origin, self.login_origins)):
            raise ValueError("`login_origins` takes origins such as https://login.example.com, with no path and no *")


class GatewaySettings(Section, frozen=True):
    listen: str = "127.0.0.1:8080"
    metrics_listen: str | None = None

    jwks_url: Name | None = None
    jwks_refresh_s: Seconds = 300
    issuer: Name | None = None
    audience: Name | None = None
    algorithms: Annotated[list[Algorithm], Meta(min_length=1)] = field(
        default_factory=lambda: list(get_args(Algorithm))
    )
    user_claim: Name = "sub"
    scope_claim: Name = "scope"
    operator_scope: Name = "natter:operate"
    claims: list[Name] = field(default_factory=list)
    development: bool = False
    allowed_origins: list[str] = field(default_factory=list)
    page: PageSettings = field(default_factory=PageSettings)

    streams: Count = 10_000
    streams_per_user: Count = 16
    requests_per_user: Count = 64
    upload_bytes_per_hour: Count = 200 << 20
    reply_timeout_s: Seconds = 50
    client_timeout_s: Seconds = 60
    keep_alive_s: Seconds = 15
    shutdown_s: Seconds = 10

    def __post_init__(self) -> None:
        host, _ = split_address(self.listen, "listen")
        if self.metrics_listen:
            split_address(self.metrics_listen, "metrics_listen")
        if not all(map(_is_origin, self.allowed_origins)):
            raise ValueError("`allowed_origins` takes origins such as https://shop.example.com, with no path and no *")
        if self.development and self.jwks_url:
            raise ValueError("`development` and `jwks_url` cannot both be set")
        if self.development and not is_loopback(host):
            raise ValueError("`development` has no login, so `listen` must be a loopback address")
        if self.jwks_url and not _is_safe_to_fetch(self.jwks_url):
            raise ValueError("`jwks_url` must be an https:// URL, or http:// on loopback")
        if self.jwks_url and not (self.issuer and self.audience):
            raise ValueError("`jwks_url` needs `issuer` and `audience`")
        if self.page.client_id and not _is_safe_to_fetch(self.issuer or ""):
            raise ValueError("`page.client_id` needs an `issuer` that is an https:// URL, or http:// on loopback")


def _is_safe_to_fetch(url: str) -> bool:
    parts = urllib.parse.urlsplit(url)
    return bool(parts.hostname) if parts.scheme == "https" else parts.scheme == "http" and is_loopback(parts.hostname)


def _is_origin(text: str) -> bool:
    parts = urllib.parse.urlsplit(text)
    return bool(parts.hostname) and text == f"{parts.scheme}://{parts.netloc}".lower() and not {"*", "@"} & set(text)
