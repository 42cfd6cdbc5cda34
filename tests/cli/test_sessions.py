import asyncio
import json
import sys
from asyncio.subprocess import PIPE

import pytest
import structlog
from typer.testing import CliRunner

from natter import AgentError, ConfigError, JsonlStore, NatterError
from natter.agent.errors import BusError, StorageError
from natter.cli import sessions as commands
from natter.runtime.config import load_config
from natter.runtime.store import JetStreamStore
from natter.tools.workspace.folder import folder_name
from tests.cli.program import HOSTILE
from tests.rig import until
from tests.session.support import FIXTURE, say


@pytest.fixture
def sessions(monkeypatch):
    """Runs a command on a thread of this process, which leaves signals and logging alone. Gives its output."""
    monkeypatch.setattr(commands, "run_until_signalled", asyncio.run)
    monkeypatch.setattr(
        commands,
        "command_config",
        lambda path, url, prefix: load_config(
            path, {"NATTER_NATS__URL": url, "NATTER_NATS__PREFIX": prefix} if url else {}
        ),
    )

    async def run(*arguments, stdin=None):
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # a service beside it logs to stdout
        arguments = list(map(str, arguments))
        result = await asyncio.to_thread(
            CliRunner().invoke, commands.sessions, arguments, stdin, catch_exceptions=False
        )
        return result.stdout

    logging = structlog.get_config().copy()
    yield run
    structlog.configure(**logging)


@pytest.fixture
def on_nats(rig):
    return ["--nats", rig.nats_url, "--prefix", rig.prefix]


async def traces(rig, secret):
    """The subjects, in any of natter's streams, of messages that hold the secret."""
    names, found = rig.names, []
    for stream in (
        *(names.inbox_stream, names.journal_stream, names.snapshot_stream),
        *(names.outbox_stream, names.dead_stream, f"OBJ_{names.files_bucket}"),
    ):
        after = 0
        while message := await rig.js.next(stream, ">", after):
            found += [message.subject] * (secret.encode() in message.data)
            after = message.seq
    return found


async def test_the_program_imports_from_a_pipe_and_reports_a_refusal_in_one_line(tmp_path):
    async def program(*arguments, stdin=b""):
        command = [sys.executable, "-m", "natter", "sessions", *arguments, "--folder", tmp_path]
        process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        return *await process.communicate(stdin), process.returncode

    assert await program("import", "-", "ann", stdin=FIXTURE.read_bytes()) == (b"imported ann\n", b"", 0)
    assert await program("import", FIXTURE, "ann") == (b"", b"natter: the session 'ann' exists already\n", 1)


async def test_a_folder_is_listed_shown_forked_and_deleted(sessions, tmp_path):
    ann, here = "ann@example.com", ["--folder", tmp_path / "new"]
    await sessions("import", FIXTURE, *here)
    await sessions("fork", ann, "white", "--at", "a3", *here)

    assert await sessions("list", *here) == f"{ann}\nwhite\n"
    assert "9 messages\t3150 tokens\tDinner on Friday\nwhite\t" in await sessions("list", "--long", *here)
    shown = await sessions("show", ann, *here)
    assert "a2 assistant [the red]\n    A 2019 Barbera.\n" in shown and "[image: data:image/png]" in shown
    assert "And a white?" not in shown
    assert f"forked from: {ann}" in await sessions("show", "white", *here)
    lines = (await sessions("tree", ann, *here)).splitlines()
    assert lines[7:10] == [
        "  |- u2 user: And a white?",
        "  |  a3 assistant: The Soave.",
        "  `- left branch_summary: A white was asked for: Soave.",
    ]
    assert lines[-1].startswith("*    name session_info")
    figures = dict(line.split() for line in (await sessions("stats", ann, *here)).splitlines())
    assert (figures["cached_tokens"], figures["uncached_tokens"], figures["cost"]) == ("1850", "1230", "0.5")

    await sessions("delete", "white", *here, stdin="n\n")
    await sessions("delete", ann, *here, stdin="y\n")
    assert await sessions("list", *here) == "white\n"
    assert "no such session" in await sessions("delete", ann, "--yes", *here)


async def test_deleting_a_file_spares_the_workspace_unless_a_configuration_is_named(sessions, tmp_path, monkeypatch):
    """A container's environment describes the service, whose sender may have a copy in the folder."""
    environment = {"NATTER_WORKSPACE__ROOT": str(tmp_path / "work")}
    monkeypatch.setattr(commands, "command_config", lambda path, *_: load_config(path, environment))
    (workspace := tmp_path / "work" / folder_name("ann")).mkdir(parents=True)
    (tmp_path / "natter.toml").touch()
    await sessions("import", FIXTURE, "ann", "--folder", tmp_path)

    assert await sessions("delete", "ann", "--yes", "--folder", tmp_path) == "deleted ann\n"
    assert workspace.exists()
    await sessions("delete", "ann", "--yes", "--folder", tmp_path, "--config", tmp_path / "natter.toml")
    assert not workspace.exists()


async def test_what_users_wrote_cannot_steer_the_terminal(sessions, tmp_path):
    await say(JsonlStore(tmp_path), HOSTILE, HOSTILE)
    hostile = json.dumps(HOSTILE)[1:-1].encode()
    data = FIXTURE.read_bytes()
    for text in (b"the red", b"Dinner", b"search", b"a2", b"earlier", b"2026", b"image/png", b"/reds"):
        data = data.replace(text, hostile)
    output = await sessions("import", "-", HOSTILE + "2", "--folder", tmp_path, stdin=data)

    commands = [[verb, one] for verb in ("show", "tree", "stats", "export") for one in (HOSTILE, HOSTILE + "2")]
    for command in (["list"], ["list", "--long"], *commands, ["fork", HOSTILE, "x"], ["delete", HOSTILE, "--yes"]):
        output += (printed := await sessions(*command, "--folder", tmp_path))
        assert "[red]a[/red]" in printed
    assert not set(output) & set("\x1b\x07\x9b\u202e")


async def test_mistakes_are_named_and_overwrite_nothing(sessions, tmp_path, on_nats):
    await sessions("import", FIXTURE, "ann", "--folder", tmp_path)
    await sessions("export", "ann", tmp_path / "saved.txt", "--folder", tmp_path)
    (tmp_path / "bad.jsonl").write_bytes(FIXTURE.read_bytes() + b"oops\n")

    with pytest.raises(NatterError, match=r"cannot write .*saved\.txt: File exists"):
        await sessions("export", "ann", tmp_path / "saved.txt", "--folder", tmp_path)
    with pytest.raises(AgentError, match="there is no session 'bob'"):
        await sessions("stats", "bob", "--folder", tmp_path)
    with pytest.raises(ConfigError, match="there is no folder"):
        await sessions("list", "--folder", tmp_path / "typo")
    with pytest.raises(BusError, match="has not run on this NATS"):
        await sessions("list", *on_nats)
    assert "bad.jsonl: line 22 is damaged" in await sessions("list", "--long", "--folder", tmp_path)


async def test_a_replica_notices_an_import_or_fork_under_an_id_that_it_has_in_memory(rig, sessions, on_nats):
    service = await rig.start()
    await rig.answer("ann", "one")
    await rig.answer("bob", "old")
    await rig.ask("bob", type="delete")
    assert (await rig.ask("eve", type="continue"))["kind"] == "refusal"
    assert {"bob", "eve"} <= service.sessions.actors.keys()
    assert await sessions("list", *on_nats) == "ann\n"

    await sessions("fork", "ann", "bob", *on_nats)
    await sessions("import", "-", "eve", *on_nats, stdin=await sessions("export", "ann", *on_nats))

    assert [await rig.answer(sender, "two") for sender in ("bob", "eve")] == ["heard one|two"] * 2
    assert len(rig.model.requests) == 4, "the model was not asked from the stale copy first"


async def test_an_import_that_nats_has_no_room_for_leaves_no_session(rig, monkeypatch):
    await rig.stop(await rig.start())
    monkeypatch.setattr("natter.bus.jetstream._RETRY_FOR_S", 0.1)
    info = await rig.js.info(rig.names.journal_stream)
    limit = {"max_bytes": info.state.bytes + (1 << 20)}
    await rig.js.call(f"STREAM.UPDATE.{rig.names.journal_stream}", info.config | limit, type(info))
    store = JetStreamStore(rig.js, rig.names)

    with pytest.raises(StorageError, match="maximum bytes"):
        await store.import_jsonl(FIXTURE.read_bytes().replace(b"The Soave.", b"secret " * 300_000), "ann")
    assert await store.list() == [] and await traces(rig, "secret")
    await store.delete("ann")
    assert not await traces(rig, "secret")


@pytest.mark.parametrize("service_is", ["running", "stopped", "just killed", "unable to read it"])
async def test_delete_erases_every_trace_of_one_sender(rig, sessions, on_nats, tmp_path, service_is):
    workspace = {"root": str(tmp_path / "work")}
    (tmp_path / "natter.toml").write_text(f"workspace.root = {json.dumps(workspace['root'])}")
    service = await rig.start()
    files = await rig.connection.client.jetstream().object_store(rig.names.files_bucket)
    for sender in ("ann", "bob"):
        await rig.answer(sender, f"{sender}'s secret")
        await rig.ask(sender, type="navigate", entry_id=(await rig.api("state", sender))["leaf_id"])
        await files.put(f"{sender}/photo", f"{sender}'s secret".encode())
        await rig.js.publish(rig.names.dead(sender), json.dumps({"body": f"{sender}'s secret"}).encode())
        (tmp_path / "work" / folder_name(sender)).mkdir(parents=True)
    answer, rig.model.script = rig.model.script, lambda request: asyncio.Event().wait()
    if service_is == "stopped":
        await rig.stop(service)
    if service_is == "unable to read it":
        await rig.js.publish(rig.names.journal("ann"), b'{"natter":99}')
    else:
        await rig.js.publish(rig.names.chat("ann"), b"ann's secret, still unanswered")
        await until(lambda: service_is == "stopped" or len(rig.model.requests) == 3)
    if service_is == "just killed":
        await rig.crash(service)
    others = await traces(rig, "bob's secret")

    assert "deleted ann" in await sessions("delete", "ann", "--yes", "--config", tmp_path / "natter.toml", *on_nats)

    await until(rig.inbox_is_empty)
    assert await traces(rig, "ann's secret") == [] and await traces(rig, "bob's secret") == others
    assert [path.name for path in (tmp_path / "work").iterdir()] == [folder_name("bob")]
    assert await sessions("list", *on_nats) == "bob\n"
    await sessions("fork", "bob", "ann", *on_nats)
    rig.model.script = answer
    if service_is == "stopped":
        await rig.start()
    if service_is != "just killed":
        assert await rig.answer("ann", "new") == "heard bob's secret|new"
