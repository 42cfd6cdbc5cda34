import json
import re
import signal

from tests.cli.program import HOSTILE, natter


def watch(rig, *arguments):
    return natter("watch", "--nats", rig.nats_url, "--prefix", rig.prefix, *arguments)


async def test_watch_follows_everyone_or_one_sender_and_prints_no_control_sequence(rig):
    await rig.start()
    async with watch(rig) as everyone, watch(rig, "ann@example.com", "--json", "--deltas") as one:
        for program in (everyone, one):
            await program.shows("watching")
        await rig.answer("bob\x1b[2J", "hello")
        await rig.answer("ann@example.com", HOSTILE)
        await everyone.shows("ann@example.com reply")
        await one.shows("in_reply_to")
        for program in (everyone, one):
            program.process.send_signal(signal.SIGINT)
            assert await program.finish() == 0
            assert not re.search("[\x1b\x07\x9b\u202e]", program.output)
    assert re.search(r"Z bob.\[2J agent_start message_ids=", everyone.output)
    *events, reply = map(json.loads, one.output.splitlines()[1:])
    assert {event["sender_id"] for event in events} == {"ann@example.com"}
    assert "".join(event.get("delta", "") for event in events) == reply["content"][0]["text"] == f"heard {HOSTILE}"
