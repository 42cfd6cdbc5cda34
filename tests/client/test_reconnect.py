import asyncio
import json

import pytest

from natter import Client, events, tool
from natter.agent.errors import NotSent
from natter.testing import NatsServer, call, say
from tests.agents import Gate
from tests.client.cable import Cable
from tests.client.test_client import collect, shout, streamed_text
from tests.rig import Rig, until

LONG_TEXT = " ".join(f"word{number}" for number in range(40))
OWN_SUBJECTS = {
    "publish": ["natter.chat.ann", "natter.api.*.ann"],
    "subscribe": ["natter.reply.ann", "natter.event.ann.*", "natter.delta.ann", "_INBOX.ann.>"],
}


@pytest.fixture
async def cable(rig):
    async with Cable(rig.nats_url) as cable:
        yield cable


async def test_a_stream_misses_and_repeats_nothing_across_a_disconnect(rig, cable):
    may_end = asyncio.Event()

    @tool
    async def wait(value: str) -> str:
        await may_end.wait()
        return value

    rig.model.script = [call("wait", {"value": "x"}, text=LONG_TEXT, pace_s=0.01), "the end"]
    await rig.start(python_tools=[wait])
    async with Client("ann", cable.url, prefix=rig.prefix) as client:
        seen = []
        streaming = asyncio.create_task(collect(client.stream("go", message_id="m1"), seen))
        await until(lambda: streamed_text(seen))
        cable.pull()
        may_end.set()
        await rig.reply("m1")
        cable.plug()
        *seen, reply = await streaming
    lifecycle = [event.type for event in seen if not isinstance(event, events.MessageUpdate)]
    assert lifecycle == [event["type"] for event in rig.events if "run_id" in event]
    assert (streamed_text(seen), reply.text) == (LONG_TEXT + "the end", "the end")


async def test_a_lost_receipt_does_not_run_the_message_twice(rig, cable):
    await rig.start()
    async with Client("ann", cable.url, prefix=rig.prefix) as client:
        cable.deaf = True
        sending = asyncio.create_task(client.send("once"))
        await until(lambda: rig.replies)
        cable.pull()
        cable.plug()
        await sending
        assert (await client.ask("more")).text == "heard once|more"


async def test_a_lost_receipt_does_not_let_a_refused_message_run(rig, cable):
    gate = Gate()
    await rig.start(python_tools=[gate.tool])
    first = rig.send("ann", "call write x")
    await rig.event("tool_execution_start")
    async with Client("ann", cable.url, prefix=rig.prefix) as client:
        cable.deaf = True
        sending = asyncio.create_task(client.send("refused", mode="reject"))
        await until(lambda: rig.replies)
        cable.pull()
        gate.open.set()
        await rig.reply(first)
        cable.plug()
        await sending
        assert (await client.ask("more")).text == "heard call write x|more"


async def test_a_message_written_during_an_outage_goes_out_after_it(rig, cable):
    await rig.start()
    async with Client("ann", cable.url, prefix=rig.prefix) as client:
        cable.pull()
        asking = asyncio.create_task(client.ask("hello"))
        await until(lambda: not client._connection.is_connected)
        cable.plug()
        assert (await asking).text == "heard hello"


@pytest.fixture
async def guarded_rig():
    users = [{"user": "natter", "password": "s"}, {"user": "ann", "password": "a", "permissions": OWN_SUBJECTS}]
    with NatsServer(config=f"authorization {{ users: {json.dumps(users)} }}") as server:
        async with Rig(server.url.replace("//", "//natter:s@"), "natter") as rig:
            yield rig


async def test_a_user_with_only_their_own_subjects_still_gets_questions_and_replies(guarded_rig):
    rig, may_answer = guarded_rig, asyncio.Event()

    async def script(request):
        await may_answer.wait()
        return say("done") if request["messages"][-1]["role"] == "tool" else call("shout", {"value": "hi"})

    rig.model.script = script
    await rig.start(python_tools=[shout], tools={"approval": ["shout"]})
    login = {"user": "ann", "password": "a", "inbox_prefix": "_INBOX.ann"}
    async with Cable(rig.nats_url) as cable, Client("ann", cable.url, **login) as client:
        seen = []
        streaming = asyncio.create_task(collect(client.stream("go", message_id="m1"), seen))
        await until(lambda: seen)
        cable.pull()
        may_answer.set()
        question = await rig.event("tool_approval_requested")
        cable.plug()
        await until(lambda: any(isinstance(item, events.ToolApprovalRequested) for item in seen))
        cable.pull()
        await rig.ask("ann", type="approve", call_id=question["call_id"], approved=True)
        await rig.reply("m1")
        cable.plug()
        assert (await streaming)[-1].text == "done"
        assert len(rig.model.requests) == 2

        async with Client("bob", cable.url, **login) as someone_else:
            with pytest.raises(NotSent, match=r"no permission for natter\.reply\.bob"):
                await someone_else.ask("hello")
            with pytest.raises(NotSent, match=r"no permission for natter\.chat\.bob"):
                await someone_else.send("hello")
