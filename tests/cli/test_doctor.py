import asyncio
import json
import socket

import pytest

from natter.agent.settings import to_section
from natter.bus.jetstream import Response
from natter.runtime import doctor
from natter.runtime.config import Config
from natter.testing import NatsServer, ScriptedModel, fail, say
from tests.cli.program import natter
from tests.security.support import shipped_server


def look(value: str) -> str:
    """Looks."""
    return value


@pytest.fixture
def closed_port():
    """Bound, so that nothing else takes it, but not listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


async def run_doctor(sections, *arguments, **variables):
    variables |= {
        f"NATTER_{name.upper()}__{key.upper()}": value for name, keys in flat(sections) for key, value in keys
    }
    async with natter("doctor", *arguments, **variables) as program:
        return await program.finish(), program.output


def flat(sections):
    tables = {f"mcp__{n}": keys for n, keys in enumerate(sections["mcp"])} | sections | {"mcp": {}}
    for name, keys in tables.items():
        yield name, [(key, value if isinstance(value, str) else json.dumps(value)) for key, value in keys.items()]


async def findings(rig, timeout_s=20, **sections):
    config = to_section(rig.sections(**sections), Config)
    return {one.about.partition(" nats:")[0]: one async for one in doctor.check_surroundings(config, timeout_s)}


class _Streams(Response):
    streams: list[str] | None = None


async def test_all_is_well_exits_0_after_one_tiny_request_and_creates_nothing(rig):
    server = await rig.serve_tools(look)

    status, output = await run_doctor(rig.sections())

    assert status == 0, output
    assert [line.split()[:2] for line in output.splitlines()] == [
        ["ok", about] for about in ("configuration:", "nats", "jetstream:", "llm:", "mcp", "index:")
    ]
    assert "`serve` will create" in output and f"1 tool on {server.subject}" in output
    (request,) = rig.model.requests
    assert request["max_tokens"] == 16 and "tools" not in request and not server.calls
    assert rig.prefix.upper() not in str((await rig.js.call("STREAM.NAMES", {}, _Streams)).streams)


async def test_it_goes_on_after_each_failure_with_advice_and_exits_1(rig, closed_port):
    rig.model.script = [fail(401, "the key hunter2-key is wrong")]
    urls = [f"nats://natter:hunter2@127.0.0.1:{closed_port}", rig.nats_url]
    sections = rig.sections(
        nats={"url": urls}, llm={"api_key_env": "KEY"}, mcp=[{"name": "gone", "subject": rig.prefix}]
    )

    status, output = await run_doctor(sections, KEY="hunter2-key")

    assert status == 1
    verdicts = [line.split()[0] for line in output.splitlines()]
    assert verdicts == ["ok", "FAIL", "->", "ok", "ok", "FAIL", "->", "FAIL", "->", "ok"]
    for advice in ("nats-server is running", "`api_key_env`", "natter mcp-bridge --subject"):
        assert advice in output
    assert "hunter2" not in output


async def test_a_wrong_configuration_exits_2_with_every_part_named(rig):
    sections = rig.sections(
        agent={"hooks": ["no.hooks"]}, tools={"python": ["no.tools"]}, nats={"token_file": "absent"}
    )

    (status, output), unreadable = await asyncio.gather(
        run_doctor(sections), run_doctor(rig.sections(llm={"mdoel": ""}))
    )

    assert status == 2
    for expected in ("agent.hooks: cannot import", "tools.python: cannot import", "nats.token_file", "ok    llm"):
        assert expected in output
    assert unreadable[0] == 2 and "llm.mdoel: unknown key" in unreadable[1]


def test_an_import_that_hangs_is_given_up(monkeypatch, tmp_path):
    (tmp_path / "sleepy_hooks.py").write_text("import time\ntime.sleep(3600)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(doctor, "_IMPORT_S", 1)

    found = doctor.check_configuration(to_section({"agent": {"hooks": ["sleepy_hooks"]}}, Config))

    assert any("'sleepy_hooks'" in one.detail and "still loading" in one.detail for one in found)


async def test_existing_streams_are_held_against_the_settings_and_left_alone(rig):
    await rig.stop(await rig.start())
    before = (await rig.js.info(rig.names.inbox_stream)).config

    async def verdict(**nats):
        found = (await findings(rig, nats=nats))["jetstream"]
        return bool(found.advice), found.detail

    assert await verdict() == (False, "the streams match the settings")
    assert await verdict(inbox_max_bytes=1 << 20) == (False, f"`serve` will update {rig.names.inbox_stream}")
    for key in ("partitions", "stream_replicas"):
        failed, detail = await verdict(**{key: 3})
        assert failed and detail.startswith(f"nats.{key}")
    assert (await rig.js.info(rig.names.inbox_stream)).config == before


async def test_a_server_without_jetstream_is_named(rig):
    with NatsServer(jetstream=False) as server:
        found = await findings(rig, nats={"url": server.url})
    assert not found["nats"].advice
    assert found["jetstream"].advice and "start nats-server with -js" in found["jetstream"].detail


async def test_a_wrong_login_inbox_or_permission_is_named(rig, monkeypatch):
    with shipped_server(monkeypatch) as server:
        login = {"url": server.url, "user": "natter", "password": "of-natter", "inbox_prefix": "_INBOX_natter"}
        mcp = [{"name": "far", "subject": "elsewhere.tools", "timeout_s": 0.5}]
        refused, no_inbox, other_prefix, other_subject = await asyncio.gather(
            findings(rig, nats=login | {"password": "wrong"}, mcp=mcp),
            findings(rig, nats=login | {"inbox_prefix": "_INBOX"}),
            findings(rig, nats=login),
            findings(rig, 1, nats=login | {"prefix": "natter"}, mcp=mcp),
        )
    assert "refused the login" in refused["nats"].advice
    assert refused["jetstream"].skipped and refused["mcp far"].skipped and not refused["llm"].advice
    assert "nats.inbox_prefix" in no_inbox["nats"].advice
    assert "publish to the subject" in other_prefix["jetstream"].advice
    assert "publish to the subject" in other_subject["mcp far"].advice


async def test_each_model_is_asked_by_itself_once(rig, closed_port):
    thinking = say("", reasoning="Let me think", finish_reason="length")
    async with ScriptedModel([fail(404, "no such model")]) as absent, ScriptedModel([thinking]) as thinker:
        urls = {"absent": absent.url, "thinker": thinker.url, "down": f"http://127.0.0.1:{closed_port}/v1"}
        models = {name: {"base_url": url, "model": name, "api_key_env": ""} for name, url in urls.items()}
        rig.model.script = [fail(503), "too late"]
        found = await findings(rig, models=models, llm={"fallback": ["thinker"]})
    assert "status page" in found["llm"].advice and len(rig.model.requests) == 1
    assert "[models.absent], check `model`" in found["models.absent"].advice
    assert "`base_url`" in found["models.down"].advice
    assert found["models.thinker"].advice is None


def plot(points: list[float]) -> str:
    """Plots."""
    return str(points)


async def test_each_model_is_shown_the_tools_and_one_that_is_left_out_is_named(rig):
    await rig.serve_tools(look, plot)
    rig.model.script = ["OK", fail(400, "Invalid schema for function 'plot': no arrays with hunter2-key"), "OK"]

    async with ScriptedModel(lambda request: "OK") as lenient:
        sections = rig.sections(llm={"api_key_env": "KEY"})
        sections["models__lenient"] = {"base_url": lenient.url, "model": "lenient"}
        status, output = await run_doctor(sections, KEY="hunter2-key")

    assert status == 1
    failure, advice, other = output.splitlines()[-3:]
    assert failure.startswith("FAIL  llm tools:") and "not offered plot (" in failure and "no arrays" in failure
    assert "tools.deny" in advice and "hunter2" not in output
    assert other == "ok    models.lenient tools: lenient takes all 3 tools"


async def test_what_never_answers_is_given_up(rig):
    async def never(_):
        await asyncio.sleep(3600)

    rig.model.script = never
    await rig.connection.client.subscribe(rig.prefix)
    await rig.connection.flush()

    found = await findings(rig, 1, mcp=[{"name": "mute", "subject": rig.prefix}])

    assert "--timeout" in found["llm"].advice and "--timeout" in found["mcp mute"].advice
