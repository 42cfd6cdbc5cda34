"""Who a bearer token stands for: a JWT checked against the provider's keys, or a bare name in development."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import jwt
import msgspec
import structlog
from msgspec import Struct

from natter.agent.errors import ConfigError
from natter.agent.text import describe
from natter.gateways.http.errors import HttpError
from natter.gateways.http.settings import GatewaySettings
from natter.protocol.subjects import check_native, from_token, to_token

log = structlog.get_logger()

_REFETCH_S = 5.0
"""The least time between two fetches that an unknown key or a failure causes."""
_FETCH_TIMEOUT_S = 5
_MAX_JWKS_BYTES = 1 << 20
_MAX_STALE_S = 86400
_CLOCK_SKEW_S = 60


@dataclass(frozen=True, slots=True)
class User:
    """What a token proves, until the Unix time `expires_at`. `claims` has those that `gateway.claims` names."""

    sender_id: str
    is_operator: bool
    expires_at: float
    claims: dict[str, Any] = field(default_factory=dict)


class _KeySet(Struct):
    keys: list[dict[str, Any]]


class Login:
    def __init__(self, settings: GatewaySettings) -> None:
        if not (settings.jwks_url or settings.development):
            raise ConfigError(
                "gateway.jwks_url: no login is set. Set it with gateway.issuer and gateway.audience, "
                "or gateway.development = true to try the gateway on this machine"
            )
        self._settings = settings
        self._keys: dict[tuple[str | None, str], jwt.PyJWK] = {}
        self._tried_at = self._fetched_at = -math.inf
        self._fetching = asyncio.Lock()

    def why_not_ready(self) -> str | None:
        is_usable = time.monotonic() - self._fetched_at < self._settings.jwks_refresh_s + _MAX_STALE_S
        return None if is_usable or self._settings.development else "the login provider's keys could not be fetched"

    async def keep_fresh(self) -> None:
        """Runs until it is cancelled. A key that the provider withdraws stops working at the next fetch."""
        while self._settings.jwks_url:
            await self._refresh(0)
            has_failed = self._fetched_at < self._tried_at
            await asyncio.sleep(min(self._settings.jwks_refresh_s, _REFETCH_S if has_failed else math.inf))

    async def user(self, authorization: str) -> User:
        """`authorization` is the header's value. Raises `HttpError`."""
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise HttpError("unauthorized", "send the header `Authorization: Bearer <token>`")
        try:
            user = User(from_token(token), True, math.inf) if self._settings.development else await self._verify(token)
            to_token(user.sender_id)
            check_native(user.sender_id)
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:
            raise HttpError("unauthorized", f"the token is not accepted: {str(error)[:200]}") from None
        return user

    async def _verify(self, token: str) -> User:
        settings, header = self._settings, jwt.get_unverified_header(token)
        if (algorithm := header.get("alg")) not in settings.algorithms:
            raise ValueError(f"its algorithm is not one of {', '.join(settings.algorithms)}")
        if (name := (header.get("kid"), algorithm)) not in self._keys:
            await self._refresh(_REFETCH_S)
        if problem := self.why_not_ready():
            raise HttpError("busy", problem)
        if name not in self._keys:
            raise ValueError("the login provider does not list its key")
        claims = jwt.decode(
            token,
            self._keys[name],
            algorithms=[algorithm],
            issuer=settings.issuer,
            audience=settings.audience,
            leeway=_CLOCK_SKEW_S,
            options={"require": ["exp", "iss", "aud", settings.user_claim], "verify_sub": False},
        )
        if not (expires_at := float(claims["exp"])) > time.time():  # the leeway is for tokens that seem too new
            raise ValueError("it has expired")
        if type(sender_id := claims[settings.user_claim]) not in (str, int):
            raise ValueError(f"its claim `{settings.user_claim}` is neither a string nor an integer")
        scopes = claims.get(settings.scope_claim)
        scopes = scopes.split(" ") if isinstance(scopes, str) else scopes
        is_operator = isinstance(scopes, list) and settings.operator_scope in scopes
        passed_on = {name: claims[name] for name in settings.claims if name in claims}
        return User(str(sender_id), is_operator, expires_at, passed_on)

    async def _refresh(self, unless_within_s: float) -> None:
        """Those who ask during a fetch share it. A failure leaves the known keys in place."""
        async with self._fetching:
            if time.monotonic() - self._tried_at < unless_within_s:
                return
            try:
                keys = self._usable(await self._fetch())
            except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError) as error:
                log.warning("gateway_jwks_failed", error=describe(error))
                self._tried_at = time.monotonic()
            else:
                self._keys = keys
                self._tried_at = self._fetched_at = time.monotonic()

    async def _fetch(self) -> _KeySet:
        url, data, timeout = str(self._settings.jwks_url), bytearray(), aiohttp.ClientTimeout(_FETCH_TIMEOUT_S)
        may_use_proxy = url.lower().startswith("https:")  # a proxy could change the keys of a plain response
        async with (
            aiohttp.ClientSession(timeout=timeout, trust_env=may_use_proxy) as session,
            session.get(url, allow_redirects=False) as got,
        ):
            if got.status != 200:
                raise ValueError(f"gateway.jwks_url answered with status {got.status}")
            async for chunk in got.content.iter_any():
                data += chunk
                if len(data) > _MAX_JWKS_BYTES:
                    raise ValueError(f"the key set has more than {_MAX_JWKS_BYTES} bytes")
        return msgspec.json.decode(data, type=_KeySet)

    def _usable(self, listed: _KeySet) -> dict[tuple[str | None, str], jwt.PyJWK]:
        """By ID and algorithm. A token need not name the key if there is only one."""
        signing = [key for key in listed.keys if key.get("use", "sig") == "sig"]
        keys: dict[tuple[str | None, str], jwt.PyJWK] = {}
        for key in signing:
            for algorithm in self._settings.algorithms:
                if key.get("alg", algorithm) == algorithm:
                    with contextlib.suppress(jwt.PyJWTError, ValueError, TypeError, KeyError):
                        keys[key.get("kid"), algorithm] = parsed = jwt.PyJWK(key, algorithm)
                        if len(signing) == 1:
                            keys[None, algorithm] = parsed
        if not keys:
            log.warning("gateway_jwks_failed", error="the key set has no key for any of gateway.algorithms")
        return keys
