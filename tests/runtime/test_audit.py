"""The `audit` lines, from a real replica's log and from the command line."""

import json

import pytest
from structlog.testing import capture_logs

from natter.agent.errors import StorageError
from natter.agent.state import ApprovalDecided
from natter.bus.journal import JetStreamJournal
from tests.agents import Gate
from tests.cli.program import natter
from tests.rig import until

NATS = {"partitions": 2}


@pytest.fixture
def lines():
    with capture_logs() as logged:
        yield lambda: [line for line in logged if line["event"] == "audit"]


def told(lines):
    return [(line["action"], line["by"], line["outcome"], line["session_id"]) for line in lines()]


async def start(rig, **tools):
    gate = Gate()
    gate.open.set()
    await rig.start([gate.tool], nats=NATS, tools={"approval": ["write"]} | tools)


async def ask_for_approval(rig, sender):
    message_id = rig.send(sender, "call write secret")
    return message_id, (await rig.event("tool_approval_requested", sender_id=sender))["call_id"]


async def test_each_decision_names_who_made_it_and_no_text(rig, lines):
    await start(rig)
    for sender, fields in {
        "ann": {"type": "approve", "approved": True},
        "bob": {"type": "approve", "approved": False, "reason": "secret", "channel": "control"},
        "cy": {"content": "secret"},
        "di": {"type": "abort"},
    }.items():
        message_id, call_id = await ask_for_approval(rig, sender)
        await rig.ask(sender, **fields, **({"call_id": call_id} if "approved" in fields else {}))
        await rig.reply(message_id)

    assert told(lines) == [
        ("approval", "sender", "approved", "ann"),
        ("approval", "operator", "denied", "bob"),
        ("command", "operator", "ok", "bob"),
        ("approval", "sender", "superseded", "cy"),
        ("approval", "natter", "cancelled", "di"),
    ]
    assert lines()[0]["tool_name"] == "write"
    assert "secret" not in repr(lines())


async def test_a_decision_is_logged_only_once_it_is_stored(rig, lines, monkeypatch):
    append, seen_at_failure = JetStreamJournal.append, []

    async def fail_once(journal, items):
        if not seen_at_failure and any(isinstance(item, ApprovalDecided) for item in items):
            seen_at_failure.append(lines())
            raise StorageError("away")
        await append(journal, items)

    monkeypatch.setattr(JetStreamJournal, "append", fail_once)
    await start(rig, approval_timeout_s=0.05)
    await rig.ask("ann", "call write secret")

    assert seen_at_failure == [[]]
    assert told(lines) == [("approval", "expiry", "expired", "ann")]


async def test_operators_commands_and_all_deletions_are_logged(rig, lines):
    await start(rig)
    await rig.ask("ann", "hello")
    await rig.ask("ann", type="name", name="secret")
    await rig.ask("ann", type="name", name="secret", channel="control", id="n")
    await rig.ask("ann", type="navigate", entry_id="secret", channel="control")
    rig.send("ann", type="name", name="secret", channel="control", id="n")
    await rig.ask("ann", type="delete")

    assert [(line["command"], line["by"], line["outcome"], "repeat" in line) for line in lines()] == [
        ("name", "operator", "ok", False),
        ("navigate", "operator", "not_found", False),
        ("name", "operator", "ok", True),
        ("delete", "sender", "ok", False),
    ]
    assert lines()[-1]["action"] == "erasure"
    assert "secret" not in repr(lines())


async def test_retention_logs_what_it_erases(rig, lines):
    await rig.start(nats=NATS, session={"retention_days": 0.2 / 86400})
    await rig.ask("ann", "hello")

    assert await until(lambda: told(lines)) == [("erasure", "retention", "ok", "ann")]


async def test_the_command_line_logs_an_erasure_though_it_hides_other_lines(tmp_path):
    async with natter("sessions", "delete", "ann", "--yes", "--folder", str(tmp_path), LOGNAME="root") as program:
        assert await program.finish() == 0
    (line,) = [json.loads(line) for line in program.output.splitlines() if line.startswith("{")]

    wanted = {"event_type": "audit", "action": "erasure", "by": "operator", "user": "root", "session_id": "ann"}
    assert wanted.items() <= line.items()
