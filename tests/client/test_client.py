import asyncio
import base64
import os

import pytest

from natter import AgentError, Client, ConfigError, Reply, events, tool
from natter.agent.errors import JetStreamError, NoAnswer, NoResponders, NotSent, PayloadTooLarge
from natter.testing import call, fail, say
from tests.rig import until

PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture
async def client(rig):
    async with Client("ann@example.com", rig.nats_url, prefix=rig.prefix) as client:
        yield client


@tool
def shout(value: str) -> str:
    return value.upper()


async def collect(stream, into=None):
    into = [] if into is None else into
    async for item in stream:
        into.append(item)
    return into


def streamed_text(items):
    return "".join(item.delta for item in items if isinstance(item, events.MessageUpdate) and item.kind == "text")


async def test_a_message_id_is_answered_once_however_often_it_is_sent(rig, client):
    await rig.start()
    message_id = await client.send("{one", metadata={"tab": 3})
    first = await client.ask("{one", message_id=message_id)
    assert (first.text, first.metadata) == ("heard {one", {message_id: {"tab": 3}})
    assert await client.ask("{one", message_id=message_id) == first
    assert len(rig.model.requests) == 1


async def test_a_stream_has_the_events_in_order_then_the_reply(rig, client):
    await rig.start(python_tools=[shout])
    *seen, reply = await collect(client.stream("call shout hello"))
    lifecycle = [event for event in seen if not isinstance(event, events.MessageUpdate)]
    await rig.event("agent_end")
    assert [event.type for event in lifecycle] == [event["type"] for event in rig.events if "run_id" in event]
    assert [event.type for event in seen[-4:]] == ["message_update", "message_end", "turn_end", "agent_end"]
    assert streamed_text(seen) == reply.text == "tool said HELLO"


async def test_a_stream_skips_other_runs_junk_and_unknown_events(rig, client):
    await rig.start(python_tools=[shout], tools={"approval": ["shout"]})
    await client.send("call shout first")
    question = await rig.event("tool_approval_requested")
    await until(rig.inbox_is_empty)
    second = asyncio.create_task(collect(client.stream("second", mode="follow_up", message_id="m2")))
    await until(lambda: waiting_inputs(rig, 1))
    token = "ann%40example%2Ecom"
    for subject in (f"event.{token}.new", f"reply.{token}", f"delta.{token}"):
        for junk in (b"\xff", b"[]", {"type": "of_the_future"}, {"stream": "X", "in_reply_to": []}):
            rig.publish(subject, junk)
    await client.approve(question["call_id"])
    *seen, reply = await second
    assert seen[0].message_ids == reply.in_reply_to == ["m2"]
    assert streamed_text(seen) == "heard call shout first|second"


async def waiting_inputs(rig, count):
    return (await rig.js.info(rig.names.inbox_stream)).state.messages == count


async def test_a_steered_message_streams_from_where_it_joins(rig, client, monkeypatch):
    await rig.start(python_tools=[shout], tools={"approval": ["shout"]})
    first = await client.send("call shout first")
    await rig.event("tool_approval_requested")
    monkeypatch.setattr("natter.client.requests.new_id", lambda: "m2")  # the caller's own ID might be a repeat
    *seen, reply = await collect(client.stream("rather not"))
    assert (seen[0].type, seen[0].message_id, reply.in_reply_to) == ("message_end", "m2", [first, "m2"])
    assert streamed_text(seen) == reply.text


async def test_a_stream_under_a_known_id_takes_up_the_question_that_its_run_waits_at(rig, client):
    await rig.start(python_tools=[shout], tools={"approval": ["shout"]})
    message_id = await client.send("call shout hello")
    await rig.event("tool_approval_requested")

    stream = client.stream("call shout hello", message_id=message_id)
    question = await anext(stream)
    await client.approve(question.call_id)
    *seen, reply = await collect(stream)

    assert (question.type, question.arguments) == ("tool_approval_requested", {"value": "hello"})
    assert streamed_text(seen) == reply.text == "tool said HELLO"


async def test_an_error_reply_is_raised_with_its_code_and_the_run_can_be_resumed(rig, client):
    rig.model.script = [fail(503), fail(503), "there you are"]
    await rig.start(llm={"attempts": 1})
    with pytest.raises(AgentError) as raised:
        await client.ask("hello")
    assert raised.value.code == "llm_unavailable"
    assert (await collect(client.stream_resume()))[-1].error.code == "llm_unavailable"
    assert (await client.resume()).text == "there you are"


async def test_an_abort_ends_the_stream_with_an_aborted_reply(rig, client):
    rig.model.script = [say("word " * 5000, pace_s=0.02)]
    await rig.start()
    seen = []
    streaming = asyncio.create_task(collect(client.stream("go on and on", message_id="m1"), seen))
    await until(lambda: streamed_text(seen))
    assert (await client.abort()).result == {"aborted": ["m1"]}
    assert (await streaming)[-1].status == "aborted"


async def test_commands_and_views_act_on_the_senders_session(rig, client):
    await rig.start(python_tools=[shout])
    await client.ask("one")
    await client.ask("two")
    page = await client.history(limit=2)
    rest = await client.history(after=page.entries[-1].id)
    assert (page.has_more, [entry.message.content[0].text for entry in rest.entries]) == (
        True,
        ["two", "heard one|two"],
    )
    assert (await client.history(latest=True, limit=2)).entries == rest.entries
    assert (await client.history(before=rest.entries[0].id)).entries == page.entries
    await client.label(page.entries[0].id, "start")
    await client.navigate(page.entries[-1].id)
    assert (await client.ask("three")).text == "heard one|three"
    assert (await client.history()).labels == {page.entries[0].id: "start"}
    await client.name("Dinner")
    await client.configure(thinking_level="low", tools=[])
    state = await client.state()
    assert (state.name, state.thinking_level, state.tools) == ("Dinner", "low", [])
    assert (await client.configure(tools="all")).result["tools"] is None
    await client.reset()
    assert (await client.ask("four")).text == "heard four"
    assert (await client.stats()).user_messages == 4
    await client.delete()
    assert (await client.history()).entries == []


async def test_refusals_of_commands_and_views_are_typed(rig, client):
    await rig.start()
    for request, code in [(client.approve("nothing"), "not_found"), (client.history(limit=0), "invalid_message")]:
        with pytest.raises(AgentError) as raised:
            await request
        assert raised.value.code == code


async def test_images_reach_the_model_whatever_their_size(rig, client, tmp_path):
    small, large = PNG + b"small", PNG + os.urandom(1 << 20)
    (tmp_path / "large.png").write_bytes(large)
    await rig.start()
    await client.ask("what are these?", images=[small, tmp_path / "large.png"])
    _, *images = rig.model.requests[0]["messages"][-1]["content"]
    assert [base64.b64decode(image["image_url"]["url"].partition(",")[2]) for image in images] == [small, large]


async def test_an_upload_is_an_object_that_other_nats_clients_can_read(rig, client):
    photo = PNG + os.urandom(1 << 20)
    await rig.stop(await rig.start())
    await client.send("", images=[photo])
    files = await rig.connection.client.jetstream().object_store(rig.names.files_bucket)
    [described] = await files.list()
    assert (await files.get(described.name)).data == photo


async def test_input_that_cannot_be_sent_fails_at_once_with_the_cause(client, tmp_path):
    with pytest.raises(AgentError, match="not a PNG"):
        await client.ask("", images=[b"plain text"])
    with pytest.raises(AgentError, match=r"cannot read the image.*missing"):
        await client.ask("", images=[tmp_path / "missing"])
    with pytest.raises(PayloadTooLarge):
        await client.ask("x" * (2 << 20))
    with pytest.raises(TypeError, match="imagse"):
        await client.ask("hello", imagse=[])
    with pytest.raises(NotSent, match="not connected"):
        await Client("ann").ask("hello")
    with pytest.raises(ConfigError, match="sender_id"):
        Client("")
    with pytest.raises(ConfigError, match="prefix"):
        Client("ann", prefix="a b")


async def test_a_prefix_that_natter_never_used_is_named(nats_url, prefix):
    async with Client("ann", nats_url, prefix=prefix, timeout_s=0.1) as client:
        with pytest.raises(NoResponders, match=f"no stream takes {prefix}"):
            await client.ask("hello")


async def test_a_full_inbox_is_an_error_and_not_a_loss(rig, client):
    await rig.stop(await rig.start(nats={"inbox_max_bytes": 2000}))
    with pytest.raises(JetStreamError, match="maximum bytes"):
        for _ in range(10):
            await client.send("x" * 500)


async def test_a_message_that_timed_out_is_answered_when_a_replica_is_back(rig, client):
    await rig.stop(await rig.start())
    async with Client(client.sender_id, rig.nats_url, prefix=rig.prefix, timeout_s=0.1) as impatient:
        with pytest.raises(NoAnswer, match="no reply to m1"):
            await impatient.ask("hello", message_id="m1")
    await rig.start()
    assert (await client.ask("hello", message_id="m1")).text == "heard hello"


async def test_a_question_is_asked_once_although_the_replica_crashes(rig, client):
    rig.model.script = [call("shout", {"value": "hi"}), "done"]
    setup = {"python_tools": [shout], "tools": {"approval": ["shout"]}}
    replica = await rig.start(**setup)
    streaming = asyncio.create_task(collect(client.stream("go")))
    question = await rig.event("tool_approval_requested")
    await rig.crash(replica, forget=True)
    await rig.start(**setup)
    rig.publish("event.ann%40example%2Ecom.tool_approval_requested", question)  # as after a crash before it parked
    await rig.connection.flush()
    await client.approve(question["call_id"])
    seen = await streaming
    assert sum(isinstance(item, events.ToolApprovalRequested) for item in seen) == 1
    assert isinstance(seen[-1], Reply) and seen[-1].text == "done"
