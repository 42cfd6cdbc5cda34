"""A login provider for public clients, which insists on PKCE."""

import base64
import hashlib
import time
import uuid

from aiohttp import web
from yarl import URL

from tests.gateways.http.door import Provider

CLIENT = "natter-pages"


class OpenIdProvider(Provider):
    """Signs in `user` with no question, granting those of `scopes` that were asked for. None refuses."""

    def __init__(self):
        super().__init__()
        self.user, self.scopes, self.lifetime_s = "ann", {"openid"}, 600
        self.asked, self.grants, self.sign_outs = [], [], 0
        self._codes, self._refresh_tokens = {}, {}

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/jwks.json", self._serve)
        app.router.add_get("/.well-known/openid-configuration", self._describe)
        app.router.add_get("/authorize", self._authorize)
        app.router.add_post("/token", self._grant)
        app.router.add_get("/sign-out", self._sign_out)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.issuer = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{self.issuer}/jwks.json"
        return self

    def token(self, user, kid="k1", **claims):
        return super().token(user, kid, **{"iss": self.issuer} | claims)

    def settings(self, **page):
        """The keys of `[gateway]`."""
        return {"issuer": self.issuer, "page": {"client_id": CLIENT} | page}

    async def _describe(self, _):
        paths = {"authorization_endpoint": "authorize", "token_endpoint": "token", "end_session_endpoint": "sign-out"}
        endpoints = {name: f"{self.issuer}/{path}" for name, path in paths.items()}
        return _json(endpoints | {"issuer": self.issuer, "id_token_signing_alg_values_supported": ["ES256"]})

    async def _authorize(self, request):
        self.asked.append(query := dict(request.query))
        assert (query["client_id"], query["response_type"], query["code_challenge_method"]) == (CLIENT, "code", "S256")
        self._codes[code := uuid.uuid4().hex] = query
        outcome = {"code": code} if self.user else {"error": "access_denied", "error_description": "Not today."}
        raise web.HTTPFound(URL(query["redirect_uri"]).with_query(outcome | {"state": query["state"]}))

    async def _grant(self, request):
        form = await request.post()
        self.grants.append(form["grant_type"])
        if form["grant_type"] == "refresh_token":
            asked = self._refresh_tokens.pop(form["refresh_token"])
        else:
            asked = self._codes.pop(form["code"])
            challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).rstrip(b"=")
            assert (challenge.decode(), form["redirect_uri"]) == (asked["code_challenge"], asked["redirect_uri"])
        self._refresh_tokens[refresh := uuid.uuid4().hex] = asked
        scope = " ".join(self.scopes & set(asked["scope"].split()))
        access = self.token(self.user, scope=scope, exp=time.time() + self.lifetime_s)
        identity = self.token(self.user, aud=CLIENT, iat=int(time.time()))
        return _json({"token_type": "Bearer", "access_token": access, "refresh_token": refresh, "id_token": identity})

    async def _sign_out(self, request):
        self.sign_outs += 1
        raise web.HTTPFound(request.query["post_logout_redirect_uri"])


def _json(body):
    return web.json_response(body, headers={"Access-Control-Allow-Origin": "*"})
