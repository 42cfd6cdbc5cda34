"""Work is taken on only when there is room for it, and what waits stays in NATS."""

import asyncio
import base64
import json

from natter.session.session import Session
from tests.faults.test_limits import Gate, code_of
from tests.rig import text_of, until, user_texts

PNG = b"\x89PNG\r\n\x1a\n"


def gauge(service, name):
    return service.metrics.registry.get_sample_value(name)


def photo(text, size=300_000):
    url = "data:image/png;base64," + base64.b64encode(PNG + bytes(size)).decode()
    return [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]


async def all_read(rig, sender):
    await rig.ask(sender, type="name", name="Answered once the rest has been read")


async def test_sessions_are_loaded_a_few_at_a_time(rig, monkeypatch):
    load, loading, most = Session.load, set(), []

    async def counted(session_id, *rest):
        loading.add(session_id)
        most.append(len(loading))
        try:
            return await load(session_id, *rest)
        finally:
            loading.discard(session_id)

    monkeypatch.setattr(Session, "load", counted)
    await rig.stop(await rig.start())
    ids = [rig.send(f"user{number}", "hello") for number in range(60)]
    await rig.start(limits={"session_loads": 3})

    assert {code_of(await rig.reply(one)) for one in ids} == {"ok"} and max(most) == 3


async def test_no_session_is_loaded_while_those_at_work_fill_their_share_of_memory(rig):
    gate = Gate(rig)
    service = await rig.start(limits={"running_bytes": 100_000, "session_loads": 1})
    rig.send("ann", "x" * 50_000)
    await until(lambda: gate.asked)
    ids = [rig.send(sender, "hello") for sender in ("bob", "cat")]
    await until(lambda: gauge(service, "natter_sessions_waiting"))

    assert len(gate.asked) == 1 and not any(service.sessions.actors[name].conversations for name in ("bob", "cat"))
    gate.open.set()
    assert {code_of(await rig.reply(one)) for one in ids} == {"ok"}
    await until(lambda: gauge(service, "natter_session_running_bytes") == 0)


async def test_a_session_that_waits_for_an_approval_keeps_nobody_out(rig, shop):
    await rig.serve_tools(*shop.tools)
    await rig.start(tools={"approval": ["buy"]}, limits={"running_bytes": 1})
    rig.send("ann", "call buy wine")
    await rig.event("tool_approval_requested")

    assert await rig.answer("bob", "hello") == "heard hello"


async def test_photos_that_wait_stay_in_nats_and_reach_the_model_in_order(rig):
    gate = Gate(rig)
    service = await rig.start()
    await (await rig.connection.client.jetstream().object_store(rig.names.files_bucket)).put("ann/a", PNG + bytes(900))
    rig.send("ann", "first")
    await until(lambda: gate.asked)
    contents = [*(photo(f"photo {number}") for number in range(8)), [{"type": "object", "name": "ann/a"}]]
    ids = [rig.send("ann", content, mode="follow_up") for content in contents]
    await all_read(rig, "ann")

    assert gauge(service, "natter_input_bytes") < 200_000
    gate.open.set()
    assert {code_of(await rig.reply(one)) for one in ids} == {"ok"}
    assert gate.asked[1:-1] == [f"photo {number}" for number in range(8)]
    assert json.dumps(rig.model.requests[-1]).count("data:image/png") == 9


async def test_photos_that_steer_join_the_run_together(rig, shop):
    await rig.serve_tools(*shop.tools)
    await rig.start()
    first = rig.send("ann", "call buy wine")
    await rig.event("tool_execution_start")
    ids = [rig.send("ann", photo(name)) for name in ("one", "two")]
    await all_read(rig, "ann")
    shop.open.set()

    assert (await rig.reply(first))["in_reply_to"] == [first, *ids]
    assert user_texts(rig.model.requests[-1])[1:] == ["one", "two"]


async def test_a_waiting_message_whose_file_is_missing_is_refused_and_so_is_its_copy(rig):
    gate = Gate(rig)
    await rig.start()
    rig.send("ann", "first")
    await until(lambda: gate.asked)
    for _ in range(2):
        rig.send("ann", [{"type": "object", "name": "ann/gone"}], id="m1")
    last = rig.send("ann", "last")
    await all_read(rig, "ann")
    gate.open.set()

    assert code_of(await rig.reply(last)) == "ok"
    await until(rig.inbox_is_empty)
    refusals = await until(lambda: [reply for reply in rig.replies if reply["in_reply_to"] == ["m1"]][1:])
    assert code_of(refusals[0]) == "not_found"


async def test_copies_of_a_pending_message_do_not_pile_up(rig):
    gate = Gate(rig)
    service = await rig.start()
    for _ in range(40):
        rig.send("ann", photo("look", 100_000), id="m1")
    await all_read(rig, "ann")

    assert gauge(service, "natter_input_bytes") < 500_000
    gate.open.set()
    assert code_of(await rig.reply("m1")) == "ok" and gate.asked == ["look"]
    await until(rig.inbox_is_empty)


async def test_a_flood_leaves_room_for_the_partition_s_other_senders(rig):
    settings = {"nats": {"partitions": 1}, "limits": {"input_bytes": 4 << 20, "messages_per_minute": 1}}
    await rig.stop(await rig.start(**settings))
    flood = [rig.send("loud", "x" * 10_000) for _ in range(800)]
    quiet = rig.send("ann", "hello")
    await rig.connection.flush()
    await rig.start(**settings)

    reply = await rig.reply(quiet)
    await rig.reply(flood[-1])

    assert rig.replies.index(reply) < len(flood) / 2
    await until(rig.inbox_is_empty)
    assert {one for reply in rig.replies for one in reply["in_reply_to"]} == {quiet, *flood}


async def test_a_new_replica_takes_on_the_runs_that_only_wait_for_a_slot(rig):
    thinking, go_on = asyncio.Event(), asyncio.Event()

    async def model(request):
        if user_texts(request)[-1] == "slow":
            thinking.set()
            await go_on.wait()
        return "done"

    rig.model.script = model
    await rig.start(limits={"model_calls": 1})
    rig.send("thinker", "slow")
    await thinking.wait()
    ids = [rig.send(f"user{number}", "hello") for number in range(20)]
    await until(lambda: sum(event.get("role") == "assistant" for event in rig.events) == 21)

    await rig.start(limits={"model_calls": 1})
    await until(lambda: len(rig.replies) >= 5)
    go_on.set()

    assert {text_of(await rig.reply(one)) for one in ids} == {"done"} and len(rig.model.requests) == 21


async def test_runs_that_shared_two_crashes_finish_side_by_side(rig):
    gate = Gate(rig)
    service = await rig.start()
    ids = [rig.send(f"user{number}", "hello") for number in range(20)]
    for crashes in (1, 2):
        await until(lambda crashes=crashes: len(gate.asked) == 20 * crashes)
        await rig.crash(service, forget=True)
        service = await rig.start()

    await until(lambda: len(gate.asked) == 60)
    gate.open.set()
    assert {code_of(await rig.reply(one)) for one in ids} == {"ok"}
