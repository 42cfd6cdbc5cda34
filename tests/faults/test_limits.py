import asyncio
import base64
import contextlib
import json
import random

import pytest

from natter.agent.errors import JetStreamError
from natter.cluster.status import read_status
from natter.testing import NatsServer, call
from natter.tools.python import tool
from tests.faults.audit import stored_replies
from tests.rig import Rig, text_of, until, user_texts


class Gate:
    """A model that answers only once it is opened."""

    def __init__(self, rig):
        self.open, self.asked = asyncio.Event(), []
        rig.model.script = self._answer

    async def _answer(self, request):
        self.asked.append(user_texts(request)[-1])
        await self.open.wait()
        return "done"


def code_of(reply):
    return reply["error"]["code"] if "error" in reply else "ok"


async def test_a_10_mb_photo_reaches_the_model_also_after_a_crash(rig):
    service = await rig.start()
    photo = b"\xff\xd8\xff" + random.Random(1).randbytes(10 << 20)
    await (await rig.connection.client.jetstream().object_store(rig.names.files_bucket)).put("ann/photo.jpg", photo)
    content = [{"type": "text", "text": "look"}, {"type": "object", "name": "ann/photo.jpg"}]
    assert await rig.answer("ann", content) == "heard look"
    await rig.crash(service, forget=True)
    await rig.start(limits={"file_bytes": 1 << 20})
    assert await rig.answer("ann", "again") == "heard look|again"
    assert len(rig.model.requests) == 2
    for request in rig.model.requests:
        url = request["messages"][1]["content"][1]["image_url"]["url"]
        assert base64.b64decode(url.removeprefix("data:image/jpeg;base64,")) == photo
    assert code_of(await rig.ask("ann", content)) == "too_large"


@pytest.fixture(params=[8 << 10, 1 << 20], ids=["8KB", "1MB"])
async def tight(request):
    """A rig on a server with this `max_payload`."""
    with NatsServer(config=f"max_payload: {request.param}") as server:
        async with Rig(server.url, "natter") as rig:
            yield rig


async def test_what_is_over_max_payload_is_cut_on_its_way_out_and_kept_whole_in_the_journal(tight):
    rig, huge = tight, "café" * (tight.connection.max_payload // 4)

    def repeat(value: str):
        return value

    settings = {
        "python_tools": [tool(repeat)],
        "tools": {"max_result_chars": 10 << 20},
        "compaction": {"enabled": False},
    }
    rig.model.script = [call("repeat", {"value": huge}), huge, "fine"]
    service = await rig.start(**settings)
    reply = await rig.ask("ann", "hello")
    assert reply.get("error") is None
    assert reply["truncated"]
    assert text_of(reply).startswith("cafécafé")
    assert text_of(reply).endswith("more characters]")
    assert (await rig.event("tool_execution_start"))["truncated"]
    assert [event.get("truncated", False) for event in rig.events if event["type"] == "message_end"] == [
        False,
        *[True] * 3,
    ]
    assert service.connection.reconnects == 0

    await rig.crash(service, forget=True)
    await rig.start(**settings)
    assert await rig.answer("ann", "and now?") == "fine"
    assert [text_of(message) == huge for message in rig.model.requests[-1]["messages"][-3:]] == [True, True, False]


async def test_input_that_fills_a_whole_nats_message_gets_its_reply_or_its_dead_letter(tight):
    rig, size = tight, tight.connection.max_payload
    service = await rig.start(compaction={"enabled": False})

    def filled(**fields):
        return json.dumps(fields | {"content": "x" * (size - len(json.dumps(fields | {"content": ""})))}).encode()

    rig.publish("chat.ann", filled(id="direct"))
    rig.publish("chat", filled(id="routed", sender_id="bob"))
    rig.publish("chat", b"\xff" * size)
    assert code_of(await rig.reply("direct")) == "ok"
    assert code_of(await rig.reply("routed")) == "too_large"
    assert (await until(lambda: rig.dead))[0]["truncated"]
    await until(rig.inbox_is_empty)
    assert service.connection.reconnects == 0


@pytest.mark.parametrize("tight", [8 << 10], indirect=True)
async def test_a_reply_gets_out_even_if_its_ids_and_metadata_alone_are_over_max_payload(tight):
    rig, gate = tight, Gate(tight)
    await rig.start()
    bushy = {f"a{x}": {f"b{y}": {f"c{z}": 0 for z in range(7)} for y in range(8)} for x in range(8)}
    ids = [rig.send("ann", "first")]
    await until(lambda: gate.asked)
    ids += [rig.send("ann", "more", id=f"{number}{'é' * 250}", metadata=bushy) for number in range(16)]
    await rig.ask("ann", type="name", name="all have been read")
    gate.open.set()
    await rig.reply(ids[-1])
    await until(rig.inbox_is_empty)
    answers = [reply for reply in await stored_replies(rig.js, rig.names, "ann") if reply["kind"] == "answer"]
    assert [one for reply in answers for one in reply["in_reply_to"]] == ids
    assert {text_of(reply) for reply in answers} == {"done"}


async def test_a_message_that_is_too_long_or_too_deep_is_refused_and_the_next_one_works(rig):
    await rig.start(limits={"message_bytes": 500, "json_depth": 4})
    assert "the limit is 500" in (await rig.ask("ann", "x" * 500))["error"]["message"]
    assert "4 levels" in (await rig.ask("ann", "hi", extra=[[[[[]]]]]))["error"]["message"]
    assert [code_of(reply) for reply in rig.replies] == ["too_large"] * 2
    assert await rig.answer("ann", "hi") == "heard hi"


async def test_the_101st_message_in_a_minute_is_refused_to_that_sender_alone(rig):
    await rig.start()
    ids = [rig.send("ann", type="name", name="x") for _ in range(100)] + [rig.send("ann", "one too many")]
    assert [code_of(await rig.reply(one)) for one in ids] == ["ok"] * 100 + ["rate_limited"]
    assert code_of(await rig.ask("ann", type="abort")) == "ok"
    assert await rig.answer("bob", "hi") == "heard hi"


async def test_model_slots_go_round_the_senders_however_much_one_has_queued(rig):
    gate = Gate(rig)
    await rig.start(limits={"model_calls": 1})
    flood = [rig.send("ann", "flood", mode="follow_up") for _ in range(10)]
    await until(lambda: gate.asked)
    for sender in ("bob", "cat"):
        rig.send(sender, sender)
        await rig.event("message_start", sender_id=sender, role="assistant")
    assert gate.asked == ["flood"]
    gate.open.set()
    await rig.reply(flood[-1])
    assert gate.asked == ["flood", "bob", "cat", *["flood"] * 9]


async def test_over_the_input_budget_the_backlog_waits_in_nats(rig):
    gate, budget = Gate(rig), 200_000
    service = await rig.start(limits={"input_bytes": budget}, nats={"partitions": 1})
    ids = [rig.send(f"user{number}", "x" * 50_000) for number in range(30)]
    await until(lambda: len(gate.asked) >= 3)
    await asyncio.sleep(0.3)  # for more to be pulled, if it were going to be
    partition = (await read_status(rig.js, rig.names)).partitions[0]
    assert partition.in_progress <= 5
    assert partition.waiting + partition.in_progress == 30
    assert budget <= service.metrics.registry.get_sample_value("natter_input_bytes") < 2 * budget
    gate.open.set()
    assert {code_of(await rig.reply(one)) for one in ids} == {"ok"}
    await until(lambda: service.metrics.registry.get_sample_value("natter_input_bytes") == 0)


async def test_over_the_cache_budget_the_longest_idle_sessions_leave_memory_and_come_back_whole(rig):
    rig.model.script = lambda request: f"{len(user_texts(request))} so far"
    service = await rig.start(session={"cache_bytes": 200_000})
    for number in range(6):
        await rig.answer(f"user{number}", "x" * 20_000)
    await until(lambda: set(service.sessions.actors) == {"user4", "user5"})
    assert service.sessions.size_bytes <= 200_000
    await rig.event("session_end", sender_id="user0", reason="memory")
    assert await rig.answer("user0", "back") == "2 so far"


async def test_a_full_inbox_refuses_new_input_and_drops_nothing(rig):
    gate = Gate(rig)
    await rig.start(nats={"inbox_max_bytes": 20_000})
    accepted = []
    with pytest.raises(JetStreamError, match="maximum bytes"):
        for number in range(100):
            body = {"id": f"m{number}", "content": "x" * 1000}
            await rig.js.publish(rig.names.chat(f"user{number}"), json.dumps(body).encode())
            accepted.append(body["id"])
    assert code_of(await rig.api("ask", "ann", content="x" * 1000)) == "busy"
    gate.open.set()
    assert {code_of(await rig.reply(one)) for one in accepted} == {"ok"}
    await until(rig.inbox_is_empty)
    assert await rig.answer("ann", "room again") == "done"


async def test_an_inbox_that_is_full_of_input_to_be_routed_still_drains(rig):
    settings = {"inbox_max_bytes": 10_000}
    await rig.stop(await rig.start(nats=settings))
    accepted = []
    with contextlib.suppress(JetStreamError):
        for number in range(100):
            body = {"id": f"m{number}", "sender_id": f"user{number % 3}", "content": "x" * 1000}
            await rig.js.publish(f"{rig.prefix}.chat", json.dumps(body).encode())
            accepted.append(body["id"])
    await rig.start(nats=settings)
    assert {code_of(await rig.reply(one)) for one in accepted} == {"ok", "busy"}
    await until(rig.inbox_is_empty)


async def test_follow_ups_behind_an_approval_leave_room_for_the_decision(rig, shop):
    await rig.serve_tools(*shop.tools)
    await rig.start(tools={"approval": ["buy"]}, limits={"input_bytes": 50_000}, nats={"partitions": 1})
    shop.open.set()
    first = rig.send("ann", "call buy wine")
    asked = await rig.event("tool_approval_requested")
    follow_ups = [rig.send("ann", "next", mode="follow_up") for _ in range(20)]
    rig.send("ann", type="approve", call_id=asked["call_id"], approved=True)
    assert text_of(await rig.reply(first)) == "tool said bought wine"
    assert (await rig.reply(follow_ups[-1]))["status"] == "ok"


async def test_input_that_routing_would_take_over_the_inboxs_own_size_limit_is_refused(rig):
    await rig.start()
    js = rig.connection.client.jetstream()
    await js.update_stream((await js.stream_info(rig.names.inbox_stream)).config.evolve(max_msg_size=1000))
    rig.publish("chat", {"id": "m1", "sender_id": "ann", "content": "x" * 940})
    assert code_of(await rig.reply("m1")) == "too_large"
