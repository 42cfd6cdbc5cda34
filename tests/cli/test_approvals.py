"""`natter approvals`."""

import getpass
import json

import pytest

from natter.agent.errors import AgentError, BusError, ConfigError
from natter.bus.settings import NatsSettings
from natter.cli import approvals
from tests.agents import Gate
from tests.cli.program import HOSTILE, natter
from tests.rig import text_of


async def test_what_waits_is_listed_and_decided_once(rig, capsys):
    gate, settings = Gate(), NatsSettings(url=rig.nats_url, prefix=rig.prefix)
    gate.open.set()
    await rig.start([gate.tool], tools={"operator_approval": ["write"]})
    first = rig.send("ann", "call write 500", thread_id="re.fund")
    big = (await rig.event("tool_approval_requested", sender_id="ann"))["call_id"]
    second = rig.send("bob", f"call write {HOSTILE}")
    odd = (await rig.event("tool_approval_requested", sender_id="bob"))["call_id"]

    async def run(*arguments):
        async with natter("approvals", *arguments, "--nats", rig.nats_url, "--prefix", rig.prefix) as program:
            assert await program.finish() == 0, program.output
            return program.output

    async def listed(sender=None, as_json=True):
        capsys.readouterr()
        await approvals._list(settings, sender, as_json)
        return [line for line in capsys.readouterr().out.splitlines() if "write" in line and "event_type" not in line]

    lines = [json.loads(line) for line in (await run("--json")).splitlines()]
    assert [(one["sender_id"], one["thread_id"], one["call_id"]) for one in lines] == [
        ("ann", "re.fund", big),
        ("bob", "default", odd),
    ]
    (row,) = await listed("bob", as_json=False)
    assert row.split()[:4] == ["bob", "default", odd, "operator"]
    assert not set(row) & set("\x1b\x9b\u202e")

    assert await run("allow", "ann", big, "--arguments", '{"value": "50"}') == f"allowed {big}\n"
    await rig.event("tool_approval_resolved", call_id=big, by=getpass.getuser())
    await rig.reply(first)
    await approvals._decide(settings, "bob", None, {"call_id": odd, "approved": False, "by": "desk", "reason": "odd"})
    assert "odd" in text_of(await rig.reply(second))
    assert (gate.started, await listed()) == (["50"], [])
    with pytest.raises(AgentError, match="is waiting for approval"):
        await approvals._decide(settings, "bob", None, {"call_id": odd, "approved": True, "by": None})


async def test_a_missing_index_is_not_taken_for_an_empty_list(rig):
    with pytest.raises(BusError, match=f"{rig.names.index_stream} is missing"):
        await approvals._list(NatsSettings(url=rig.nats_url, prefix=rig.prefix), None, True)


@pytest.mark.parametrize("arguments", ["{", "[]"])
def test_a_correction_is_a_json_object(arguments):
    with pytest.raises(ConfigError, match="--arguments"):
        approvals.allow("ann", "call", arguments=arguments)
