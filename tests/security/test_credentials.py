import json
from pathlib import Path

import aiohttp
import pytest
import trustme
from structlog.testing import capture_logs

from natter import Client
from natter.agent.errors import ConfigError
from natter.bus.settings import connect_options
from natter.runtime.config import load_config
from natter.testing import NatsServer
from natter.testing.nats_server import free_port
from tests.rig import until
from tests.security.keys import Operator, new_key
from tests.security.support import connected, replica, server_including

SECRET = "hunter2-S3cret"
WITH_PASSWORD = f'authorization {{ user: natter, password: "{SECRET}" }}'
WITH_TOKEN = f'authorization {{ token: "{SECRET}" }}'


@pytest.fixture
def file(tmp_path):
    def write(content, name="secret"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return write


@pytest.fixture
def certificates(file, monkeypatch):
    """The settings of a client that the server of tls.conf trusts."""
    authority = trustme.CA()
    own, client = authority.issue_cert("127.0.0.1", "nats.test"), authority.issue_cert("natter.test")
    monkeypatch.setenv("NATS_CERT_FILE", json.dumps(file(own.cert_chain_pems[0].bytes(), "server.pem")))
    monkeypatch.setenv("NATS_KEY_FILE", json.dumps(file(own.private_key_pem.bytes(), "server.key")))
    monkeypatch.setenv("NATS_CA_FILE", json.dumps(ca_file := file(authority.cert_pem.bytes(), "ca.pem")))
    return {
        "tls_ca_file": ca_file,
        "tls_cert_file": file(client.cert_chain_pems[0].bytes(), "client.pem"),
        "tls_key_file": file(client.private_key_pem.bytes(), "client.key"),
    }


async def assert_serves(model, nats):
    async with replica(model, nats), connected(nats) as connection, Client("ann", connection) as ann:
        assert (await ann.ask("hello")).text == "heard hello"


async def assert_connects(nats):
    async with connected(nats) as connection:
        assert (await connection.request("$JS.API.INFO", timeout_s=20)).data.startswith(b"{")


async def assert_refused(model, nats, advice):
    """The replica stays up, is not ready, and logs what to do. Returns its log."""
    with capture_logs() as log:
        async with replica(model, nats, wait=False) as service:
            await until(lambda: [line for line in log if advice in (line.get("advice") or "")])
            async with aiohttp.request("GET", f"http://127.0.0.1:{service.http_port}/readyz") as response:
                assert (response.status, await response.text()) == (503, "not connected to NATS\n")
    return str(log)


async def test_a_password_comes_from_a_key_a_file_or_the_url(scripted, file):
    with NatsServer(config=WITH_PASSWORD) as server:
        login = {"url": server.url, "user": "natter"}
        await assert_serves(scripted, login | {"password_file": file(f"{SECRET}\n")})
        await assert_connects(login | {"password": SECRET})
        in_url = server.url.replace("//", f"//natter:{SECRET}@")
        await assert_connects({"url": in_url})
        assert SECRET not in await assert_refused(scripted, {"url": in_url.replace("@", "x@")}, "refused the login")
        await assert_refused(scripted, {"url": server.url}, "refused the login")


async def test_a_token_comes_from_a_key_or_a_file(scripted, file):
    with NatsServer(config=WITH_TOKEN) as server:
        await assert_serves(scripted, {"url": server.url, "token": SECRET})
        await assert_connects({"url": server.url, "token_file": file(SECRET)})
        assert SECRET not in await assert_refused(scripted, {"url": server.url, "token": SECRET * 2}, "nats.token")


async def test_an_nkey_seed_comes_from_a_key_or_a_file(scripted, file):
    key = new_key()
    with NatsServer(config=f"authorization {{ users: [{{ nkey: {key.public_key.decode()} }}] }}") as server:
        await assert_serves(scripted, {"url": server.url, "nkey_seed_file": file(key.seed + b"\n")})
        await assert_connects({"url": server.url, "nkey_seed": key.seed.decode()})
        await assert_refused(scripted, {"url": server.url, "nkey_seed": new_key().seed.decode()}, "nats.nkey_seed")


async def test_a_credentials_file_logs_in_to_an_operators_account(scripted, file):
    operator = Operator()
    with NatsServer(config=operator.config) as server:
        nats = {"url": server.url, "credentials_file": file(operator.credentials())}
        await assert_serves(scripted, nats)
        file(operator.credentials().replace("\n", "\r\n"))
        await assert_connects(nats)
        file(Operator().credentials())
        await assert_refused(scripted, nats, "nats.credentials_file")


async def test_a_corrected_file_is_taken_up_without_a_restart(scripted, file):
    with NatsServer(config=WITH_TOKEN) as server:
        async with replica(scripted, {"url": server.url, "token_file": file("old")}, wait=False) as service:
            await until(lambda: service.connection.last_error)
            file(SECRET)
            await until(lambda: service.why_not_ready() is None)


async def test_mutual_tls_needs_a_certificate_that_each_side_trusts(scripted, certificates, file):
    with server_including("tls.conf") as server:
        nats = {"url": server.url} | certificates
        await assert_serves(scripted, nats)
        await assert_connects(nats | {"url": server.url.replace("nats:", "tls:"), "tls_server_name": "nats.test"})
        await assert_refused(scripted, nats | {"tls_server_name": "other.test"}, "nats.tls_server_name")
        await assert_refused(scripted, nats | {"tls_ca_file": file(trustme.CA().cert_pem.bytes())}, "nats.tls_ca_file")
        await assert_refused(scripted, nats | {"tls_cert_file": None, "tls_key_file": None}, "nats.tls_cert_file")


async def test_a_refusal_that_repeats_is_logged_once(scripted, certificates):
    with server_including("tls.conf") as server, capture_logs() as log:
        nats = {"url": server.url, "tls_ca_file": certificates["tls_ca_file"]}
        async with replica(scripted, nats, wait=False):
            await until(lambda: (server.folder / "nats.log").read_text().count("provide a certificate") > 3)
    errors = [line["error"] for line in log if line["event"] == "nats_error"]
    assert errors and len(errors) == len(set(errors))


async def test_a_renewed_certificate_is_taken_up_without_a_restart(scripted, certificates, file):
    stranger = file(trustme.CA().issue_cert("natter.test").private_key_and_cert_chain_pem.bytes())
    with server_including("tls.conf") as server:
        nats = {"url": server.url, "tls_ca_file": certificates["tls_ca_file"], "tls_cert_file": stranger}
        async with replica(scripted, nats, wait=False) as service:
            await until(lambda: service.connection.last_error)
            file("".join(Path(certificates[key]).read_text() for key in ("tls_cert_file", "tls_key_file")))
            await until(lambda: service.why_not_ready() is None)


@pytest.mark.parametrize("first", [False, True])
async def test_tls_needs_no_client_certificate_unless_the_server_asks(certificates, first):
    tls = f"tls {{ cert_file: $NATS_CERT_FILE, key_file: $NATS_KEY_FILE, handshake_first: {first} }}"
    with NatsServer(config=tls) as server:
        await assert_connects({"url": server.url, "tls_ca_file": certificates["tls_ca_file"], "tls_first": first})


async def test_the_servers_name_is_checked_over_websocket_too(scripted, certificates):
    address = f"127.0.0.1:{free_port()}"
    tls = "tls { cert_file: $NATS_CERT_FILE, key_file: $NATS_KEY_FILE }"
    with NatsServer(config=f"websocket {{ listen: {address}, {tls} }}"):
        nats = {"url": f"wss://{address}", "tls_ca_file": certificates["tls_ca_file"]}
        await assert_connects(nats | {"tls_server_name": "nats.test"})
        await assert_refused(scripted, nats | {"tls_server_name": "other.test"}, "nats.tls_server_name")


async def test_tls_settings_never_fall_back_on_plain_text(scripted, certificates, nats_url):
    await assert_refused(scripted, {"url": nats_url} | certificates, "does not offer TLS")


def nats_config(**keys):
    return load_config(None, {f"NATTER_NATS__{key.upper()}": value for key, value in keys.items()})


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"token": SECRET, "nkey_seed": SECRET}, "nats.nkey_seed: and `token` cannot both"),
        ({"token": SECRET, "url": f"nats://a:{SECRET}@127.0.0.1"}, "nats.token: and a login in `url`"),
        ({"password": SECRET}, "nats.user: goes together with"),
        ({"user": "natter"}, "nats.user: goes together with"),
        ({"url": f"nats://natter:4222/{SECRET}@127.0.0.1"}, "nats.url: must look like"),
        ({"url": "ws://127.0.0.1,nats://127.0.0.1"}, "nats.url: cannot mix"),
        ({"inbox_prefix": "_INBOX.>"}, "nats.inbox_prefix"),
        ({"nkey_seed": SECRET}, "nats.nkey_seed: found no user's NKey seed"),
        ({"token_file": SECRET}, "nats.token_file: cannot read the file: No such file"),
        ({"credentials_file": "FILE"}, "nats.credentials_file: the file holds no user JWT"),
        ({"tls_ca_file": "FILE"}, "nats.tls_ca_file: the file holds no PEM"),
        ({"tls_cert_file": "FILE"}, "nats.tls_cert_file: expected a PEM certificate"),
        ({"tls_cert_file": "FILE", "tls_key_file": "absent"}, "nats.tls_key_file: cannot read"),
        ({"tls_key_file": "FILE"}, "nats.tls_key_file: needs `tls_cert_file`"),
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is_quoted(keys, complaint, file):
    with pytest.raises(ConfigError, match=complaint) as raised:
        connect_options(nats_config(**{key: file(SECRET) if is_ == "FILE" else is_ for key, is_ in keys.items()}).nats)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    "environment",
    [
        {"NATTER_NATS__USER": "natter", "NATTER_NATS__PASSWORD": SECRET},
        {"NATTER_NATS__TOKEN": SECRET},
        {"NATTER_NATS__NKEY_SEED": SECRET},
        {"NATTER_NATS__URL": f"nats://natter:a@{SECRET}@127.0.0.1,{SECRET}@127.0.0.1"},
        {"NATTER_LLM__HEADERS__AUTHORIZATION": SECRET, "NATTER_MODELS__FAST__QUERY__KEY": SECRET},
        {"NATTER_LLM__BASE_URL": f"http://127.0.0.1/v1?key={SECRET}"},
    ],
)
def test_the_repr_of_a_configuration_shows_no_secret(environment):
    shown = repr(load_config(None, environment))
    assert SECRET not in shown
    assert "127.0.0.1" in shown
