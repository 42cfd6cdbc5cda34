import asyncio
import json

import pytest

from natter.agent.errors import AgentError, NoAnswer
from natter.bus.streams import read_inbox
from natter.cluster.dead_letters import DeadLetters
from natter.protocol import msghandler
from tests.cli.program import HOSTILE, natter
from tests.rig import text_of, until


async def dead(rig, *arguments):
    async with natter("dead", *arguments, "--nats", rig.nats_url, "--prefix", rig.prefix) as program:
        return await program.finish(), program.output


async def bury(rig, *bodies):
    """On the bare subject, where a body that names no sender is a dead letter."""
    await rig.start()
    for count, body in enumerate(bodies, 1):
        rig.publish("chat", body)
        await until(lambda: len(rig.dead) == count)  # noqa: B023
    await until(rig.inbox_is_empty)
    return DeadLetters(rig.js, rig.names, await read_inbox(rig.js, rig.names))


async def test_letters_are_listed_harmlessly_and_replayed_once(rig):
    await bury(rig, HOSTILE.encode(), b"\xff" * rig.connection.max_payload, b"\xff")
    await rig.js.publish(rig.names.dead(), b'{"stream": "a stray receipt"}')
    code, output = await dead(rig, "list")
    assert code == 0
    assert [line.split()[0] for line in output.splitlines()[::2]] == ["1", "2", "3"]
    assert "(no sender)  no usable sender" in output
    assert not set(output) & set("\x1b\x07\x9b\u202e")

    code, output = await dead(rig, "replay", "1", "2", "3", "9", "--sender", "ann")
    audit = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    sent, cut, unreadable, missing = sorted(line for line in output.splitlines() if not line.startswith("{"))
    assert code == 1
    assert [(line["outcome"], line.get("session_id")) for line in audit] == [("ok", "ann"), *[("failed", None)] * 3]
    assert text_of(await rig.reply(sent.split()[3])) == f"heard {HOSTILE}"
    assert "was cut" in cut
    assert "cannot be read" in unreadable
    assert "no such letter" in missing

    _, output = await dead(rig, "list", "--json")
    assert [json.loads(line)["number"] for line in output.splitlines()] == [2, 3]


@pytest.mark.parametrize(
    "body",
    [
        {"id": "m1", "content": "hello"},
        {"msgMeta": {"msgId": "m1"}, "payload": {"text": "hello"}},
        json.loads(msghandler.encode([msghandler.Payload.of("msg", "text", b"hello")], send_to="", purpose="chat"))
        | {"msg_id": "m1", "sender_id": ""},
    ],
    ids=["native", "msgMeta", "msghandler"],
)
async def test_a_replay_needs_a_sender_and_gets_an_id_that_has_no_reply_yet(rig, body):
    letters = await bury(rig, body)
    await rig.answer("ann", "earlier", id="m1")
    with pytest.raises(AgentError, match="no sender"):
        await letters.replay(1)
    _, new_id = await letters.replay(1, "ann")
    assert new_id.startswith("m1-replay-")
    assert text_of(await rig.reply(new_id)) == "heard earlier|hello"


async def test_a_replay_that_is_repeated_after_it_broke_off_runs_once(rig, monkeypatch):
    letters, call = await bury(rig, b"hello"), rig.js.call

    async def fail_to_delete(verb, *arguments):
        if "MSG.DELETE" in verb:
            raise NoAnswer("no answer in time")
        return await call(verb, *arguments)

    monkeypatch.setattr(rig.js, "call", fail_to_delete)
    outcomes = await asyncio.gather(*(letters.replay(1, "ann") for _ in range(2)), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [NoAnswer] * 2
    monkeypatch.undo()
    await rig.reply((await letters.replay(1, "ann"))[1])
    assert await rig.answer("ann", "next") == "heard hello|next"


async def test_a_letter_stays_with_its_sender_and_its_channel(rig):
    letters = await bury(rig)
    letter = {"reason": "", "subject": rig.names.control("ann"), "timestamp": "", "sender_id": "ann"}
    await rig.js.publish(rig.names.dead("ann"), json.dumps(letter | {"body": '{"content": "no command"}'}).encode())
    assert [[one.number async for one in letters.read(sender)] for sender in ("ann", "bob")] == [[1], []]
    with pytest.raises(AgentError, match="someone else's"):
        await letters.replay(1, "bob")
    assert "control subject" in (await rig.reply((await letters.replay(1))[1]))["error"]["message"]
