"""A gateway on a real port beside a rig, with a login provider of its own."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from typing import Any, NamedTuple

import aiohttp
import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from natter.agent.settings import to_section
from natter.runtime.config import GatewayConfig
from natter.runtime.gateway import running_gateway
from tests.rig import until

ISSUER = "https://login.example.com/"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Provider:
    """Serves the public halves of `keys`, and signs tokens. With `answer` set, it serves that response instead."""

    def __init__(self):
        self.keys, self.fetches, self.answer = {}, 0, None
        self.add_key("k1")

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/jwks.json", self._serve)
        self._runner = web.AppRunner(app, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/jwks.json"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _serve(self, _):
        self.fetches += 1
        if self.answer:
            return self.answer()
        listed = [
            jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | {"kid": kid}
            for kid, (key, algorithm) in self.keys.items()
        ]
        return web.json_response({"keys": listed})

    def add_key(self, kid, key=None, algorithm="ES256"):
        self.keys[kid] = key or ec.generate_private_key(ec.SECP256R1()), algorithm

    def token(self, user, kid="k1", **claims):
        """A claim that is None is left out."""
        claims = {"sub": user, "iss": ISSUER, "aud": "natter", "exp": time.time() + 600} | claims
        return jwt.encode({k: v for k, v in claims.items() if v is not None}, *self.keys[kid], {"kid": kid})


class Answer(NamedTuple):
    status: int
    body: Any
    headers: Any

    @property
    def refusal(self):
        return self.status, self.body["error"]["code"]


class Frame(NamedTuple):
    """A server-sent event. `data` is None for a bare ID or a keep-alive, and parsed if it is JSON."""

    id: str | None
    event: str | None
    data: Any


class Door:
    """`url` is that of the gateway that was started last. Requests go there, as the user or with the token given."""

    def __init__(self, rig, provider):
        self.rig, self.provider, self.token = rig, provider, provider.token
        self._stack, self._running = contextlib.AsyncExitStack(), contextlib.AsyncExitStack()

    async def __aenter__(self):
        await self._stack.enter_async_context(self._running)
        self.http = await self._stack.enter_async_context(aiohttp.ClientSession())
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def sections(self, limits=(), nats=(), tracing=(), log=(), **keys):
        login = {"jwks_url": self.provider.url, "issuer": ISSUER, "audience": "natter"}
        return {
            "nats": {"url": self.rig.nats_url, "prefix": self.rig.prefix} | dict(nats),
            "limits": dict(limits),
            "tracing": dict(tracing),
            "log": dict(log),
            "gateway": {"listen": "127.0.0.1:0"} | ({} if keys.get("development") else login) | keys,
        }

    async def start(self, wait=True, **keys):
        """A gateway in the test's event loop. The keywords are keys of `[gateway]`, or the other sections."""
        config = to_section(self.sections(**keys), GatewayConfig)
        running = await self._running.enter_async_context(running_gateway(config))
        self.url, self.gateway = running.url, running.gateway
        if wait:
            await asyncio.wait_for(running.ready(), 20)
        return self

    async def stop(self):
        """Shuts down all gateways that were started."""
        await self._running.aclose()

    def run(self, command, sections, **options):
        """A process of natter's, which is killed with the gateways."""
        variables = {
            f"NATTER_{section}__{key}".upper(): value if isinstance(value, str) else json.dumps(value)
            for section, table in sections.items()
            for key, value in dict(table).items()
        }
        process = subprocess.Popen([sys.executable, "-m", "natter", command], env=os.environ | variables, **options)
        self._running.callback(process.wait)
        self._running.callback(process.kill)
        return process

    async def spawn(self, port=None, stderr=None, **keys):
        """`natter gateway` as a process, which is returned once it is ready."""
        address = f"127.0.0.1:{port or free_port()}"
        process = self.run("gateway", self.sections(listen=address, **keys), stderr=stderr)
        self.url = f"http://{address}"

        async def is_ready():
            assert process.poll() is None
            with contextlib.suppress(aiohttp.ClientError):
                return (await self.request("GET", "/readyz", None)).status == 200

        await until(is_ready, 60)
        return process

    def open(self, method, path, user="ann", body=None, *, token=None, headers=(), **options):
        """aiohttp's response, for `async with`. `path` goes out as it is written."""
        token = token or (user and self.token(user))
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | dict(headers)
        url = aiohttp.client.URL(self.url + path, encoded=True)
        return self.http.request(method, url, json=body, headers=headers, **options)

    async def request(self, *arguments, **options):
        async with self.open(*arguments, **options) as response:
            is_json = response.content_type == "application/json"
            return Answer(response.status, await (response.json() if is_json else response.text()), response.headers)

    @contextlib.asynccontextmanager
    async def stream(self, *arguments, cursor=None, headers=(), **options):
        """Yields an iterator of `Frame`s, once the status has come."""
        headers = {"Accept": "text/event-stream"} | ({"Last-Event-ID": cursor} if cursor else {}) | dict(headers)
        async with self.open(*arguments, headers=headers, **options) as response:
            assert response.status == 200, await response.text()
            async with contextlib.aclosing(_frames(response)) as frames:
                yield frames


async def _frames(response):
    rest = b""
    async for chunk in response.content.iter_any():
        *whole, rest = (rest + chunk).split(b"\n\n")
        for block in whole:
            fields = {name: value for name, _, value in (line.partition(": ") for line in block.decode().split("\n"))}
            data = fields.get("data")
            yield Frame(fields.get("id"), fields.get("event"), json.loads(data) if data and data[0] == "{" else data)


async def read_until(frames, wanted):
    """The frames that have data, up to the first whose data has the items of `wanted`."""
    seen = []
    async with asyncio.timeout(30):
        async for frame in frames:
            if frame.data:
                seen.append(frame)
                if wanted.items() <= frame.data.items():
                    return seen
    raise AssertionError(f"the stream ended without {wanted}: {seen[-3:]}")
