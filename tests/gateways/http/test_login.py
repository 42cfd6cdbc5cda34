"""Who gets in, and from where."""

import asyncio
import base64
import hashlib
import hmac
import json
import time

import pytest
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from natter.agent.errors import ConfigError
from natter.gateways.http import login
from tests.gateways.http.door import ISSUER, Provider
from tests.rig import until

SHOP = "https://shop.example.com"


async def is_let_in(door, token):
    """By a route that needs no replica: past the login, the ID is too long."""
    answer = await door.request("GET", "/v1/threads/" + "t" * 300, token=token)
    assert answer.refusal in ((400, "invalid_message"), (401, "unauthorized"))
    return answer.status == 400


def self_made(algorithm, secret=None, **header):
    claims = {"sub": "ann", "iss": ISSUER, "aud": "natter", "exp": time.time() + 600}
    encode = lambda data: base64.urlsafe_b64encode(data).rstrip(b"=")  # noqa: E731
    signed = b".".join(encode(json.dumps(one).encode()) for one in ({"alg": algorithm, "kid": "k1"} | header, claims))
    return (signed + b"." + (encode(hmac.digest(secret, signed, hashlib.sha256)) if secret else b"")).decode()


async def test_only_a_current_token_of_the_issuer_for_this_audience_gets_in(door, provider):
    await door.start()
    public = provider.keys["k1"][0].public_key()
    pem = public.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    head, _, signature = door.token("ann").split(".")
    good = {
        "plain": door.token("ann"),
        "one of several audiences": door.token("ann", aud=["other", "natter"]),
        "a provider's clock that is a little ahead": door.token("ann", nbf=time.time() + 20),
        "a number as the user": door.token(7),
    }
    bad = {
        "expired a moment ago": door.token("ann", exp=time.time() - 1),
        "no expiry": door.token("ann", exp=None),
        "an expiry that is no number": door.token("ann", exp=float("nan")),
        "not valid yet": door.token("ann", nbf=time.time() + 600),
        "another issuer": door.token("ann", iss="https://login.example.com"),
        "no issuer": door.token("ann", iss=None),
        "another audience": door.token("ann", aud="natter2"),
        "no audience": door.token("ann", aud=None),
        "no user": door.token(None),
        "an empty user": door.token(""),
        "a user that is a list": door.token(["ann"]),
        "a user that is too long": door.token("a" * 257),
        "a user that is not Unicode": door.token("\ud800"),
        "a reserved user": door.token("synadia:ann"),
        "another provider's key": Provider().token("ann"),
        "another token's claims": f"{head}.{door.token('bob').split('.')[1]}.{signature}",
        "no signature": self_made("none"),
        "the public key as a shared secret": self_made("HS256", pem),
        "an algorithm that is a list": self_made(["ES256"]),
        "a key ID that is a list": self_made("ES256", kid=[]),
        "no JWT": "ann",
    }

    assert [name for name, token in (good | bad).items() if await is_let_in(door, token)] == list(good)
    for headers in {}, {"Authorization": f"Basic {good['plain']}"}, {"Cookie": f"token={good['plain']}"}:
        answer = await door.request("GET", f"/v1/threads?access_token={good['plain']}", None, headers=headers)
        assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")


async def test_only_the_listed_algorithms_are_taken(door, provider):
    provider.add_key("rsa", key := rsa.generate_private_key(65537, 2048), "RS256")
    provider.add_key("pss", key, "PS256")
    provider.add_key("ed", ed25519.Ed25519PrivateKey.generate(), "EdDSA")
    provider.add_key("p384", ec.generate_private_key(ec.SECP384R1()), "ES384")

    await door.start()
    assert all([await is_let_in(door, door.token("ann", kid)) for kid in provider.keys])
    await door.start(algorithms=["RS256"])
    assert [kid for kid in provider.keys if await is_let_in(door, door.token("ann", kid))] == ["rsa"]


async def test_a_new_key_works_at_once_and_unknown_keys_do_not_flood_the_provider(door, provider, monkeypatch):
    await door.start()
    provider.add_key("unlisted")
    unlisted, _ = door.token("ann", "unlisted"), provider.keys.pop("unlisted")

    monkeypatch.setattr(login, "_REFETCH_S", 600)
    assert not any([await is_let_in(door, unlisted) for _ in range(20)])
    assert provider.fetches == 1

    monkeypatch.setattr(login, "_REFETCH_S", 0)
    provider.add_key("k2")
    assert await is_let_in(door, door.token("ann", "k2")) and await is_let_in(door, door.token("ann", "k1"))


async def test_a_withdrawn_key_stops_working_and_a_failing_provider_locks_nobody_out(door, provider):
    provider.add_key("k2")
    await door.start(jwks_refresh_s=0.02)
    old, new = door.token("ann", "k1"), door.token("ann", "k2")

    async def fetched_again():
        fetches = provider.fetches
        await until(lambda: provider.fetches > fetches + 1)

    del provider.keys["k1"]
    await fetched_again()
    assert not await is_let_in(door, old)
    for failure in {"status": 500}, {"text": "<html>"}, {"text": " " * (2 << 20)}:
        provider.answer = lambda failure=failure: web.Response(**failure)
        await fetched_again()
        assert await is_let_in(door, new)


async def test_it_is_not_ready_until_it_has_the_keys(door, provider):
    provider.answer = lambda: web.Response(status=503)
    await door.start(wait=False, jwks_refresh_s=0.02)

    assert (await door.request("GET", "/v1/threads")).refusal == (503, "busy")
    assert [(await door.request("GET", path, None)).status for path in ("/readyz", "/healthz")] == [503, 200]
    provider.answer = None
    await until(lambda: door.gateway.why_not_ready() is None)
    assert await is_let_in(door, door.token("ann"))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"jwks_url": None}, "no login is set"),
        ({"issuer": None}, "needs `issuer` and `audience`"),
        ({"audience": None}, "needs `issuer` and `audience`"),
        ({"jwks_url": "http://login.invalid/jwks.json"}, "https://"),
        ({"algorithms": ["HS256"]}, "algorithms"),
        ({"algorithms": ["none"]}, "algorithms"),
        ({"allowed_origins": ["*"]}, "allowed_origins"),
        ({"development": True, "listen": "gateway.invalid:8080"}, "loopback"),
        ({"development": True, "jwks_url": "https://login.invalid/"}, "cannot both be set"),
    ],
)
async def test_it_refuses_to_start_without_a_sound_login(door, keys, named):
    with pytest.raises(ConfigError, match=named):
        await door.start(**keys)


async def test_in_development_the_token_is_the_name_and_other_sites_are_kept_out(rig, door):
    await rig.start()
    await door.start(development=True, allowed_origins=["http://localhost:3000"])

    async def status(**headers):
        return (await door.request("GET", "/v1/threads", token="ann", headers=headers)).status

    answer = await door.request("POST", "/v1/threads/t/messages", body={"content": "hi"}, token="ann")
    assert answer.body["sender_id"] == "ann"
    assert [await status(Origin=one) for one in (door.url, "http://localhost:3000", SHOP, "null")] == [
        200,
        200,
        403,
        403,
    ]
    assert [await status(Host=one) for one in ("localhost:8080", "shop.example.com", "[")] == [200, 403, 403]


async def test_only_listed_origins_may_read_responses_and_errors(door):
    await door.start(allowed_origins=[SHOP])
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,last-event-id"}

    for origin in SHOP, f"{SHOP}.example.org", "https://shopxexample.com", "http://shop.example.com", "null":
        preflight = await door.request("OPTIONS", "/v1/threads/t/messages", None, headers={"Origin": origin} | asking)
        refusal = await door.request("GET", "/v1/threads", None, headers={"Origin": origin})
        assert (preflight.status == 204) == (origin == SHOP)
        for answer in preflight, refusal:
            assert answer.headers.get("Access-Control-Allow-Origin") == (SHOP if origin == SHOP else None)
            assert "Access-Control-Allow-Credentials" not in answer.headers


async def test_keys_are_fetched_through_the_proxy_only_with_tls(door, provider, monkeypatch):
    asked = []

    async def refuse(reader, writer):
        asked.append((await reader.readline()).split()[0])
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1") as proxy:
        for name in "http_proxy", "https_proxy":
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        await door.start()
        await door.start(jwks_url=provider.url.replace("http:", "https:"), wait=False)
        assert set(await until(lambda: asked)) == {b"CONNECT"}
