"""Input comes again that was answered long ago, as it does when NATS loses acknowledgements."""

import json

from tests.faults.audit import audit, journal_items, stored, stored_replies
from tests.rig import until


def lose_acknowledgements(service, monkeypatch):
    notify = service.connection.notify
    monkeypatch.setattr(
        service.connection,
        "notify",
        lambda subject, *args, **options: subject.startswith("$JS.ACK.") or notify(subject, *args, **options),
    )


async def redeliver(rig, service, **sections):
    await rig.crash(service, forget=True)
    assert not await rig.inbox_is_empty()
    await rig.start(**sections)
    await until(rig.inbox_is_empty)


async def test_no_kind_of_input_is_answered_or_acted_on_again(rig, shop, monkeypatch):
    shop.open.set()
    await rig.serve_tools(*shop.tools)
    service = await rig.start()
    lose_acknowledgements(service, monkeypatch)
    await rig.answer("ann", "call buy wine")
    await rig.ask("ann", type="reset")
    await rig.ask("ann", "")
    await rig.ask("ann", type="approve", call_id="none", approved=True)
    for count, (subject, body) in enumerate(
        [("chat.ann", b"plain"), ("chat", {"sender_id": "ann", "text": "bare"})], 5
    ):
        rig.publish(subject, body)
        await until(lambda: len(rig.replies) == count)  # noqa: B023
    rig.publish("chat", b"nobody")
    await until(lambda: rig.dead)
    await service.connection.flush()
    before = await stored_replies(rig.js, rig.names, "ann"), await journal_items(rig.js, rig.names, "ann")
    await redeliver(rig, service)
    assert (await stored_replies(rig.js, rig.names, "ann"), await journal_items(rig.js, rig.names, "ann")) == before
    assert len(await stored(rig.js, rig.names.dead_stream, ">")) == 1
    assert shop.bought == ["wine"]


async def test_a_message_that_was_refused_for_its_file_stays_refused_once_the_file_is_there(rig, monkeypatch):
    service = await rig.start()
    lose_acknowledgements(service, monkeypatch)
    refused = await rig.ask("ann", [{"type": "object", "name": "ann/photo"}])
    assert refused["error"]["code"] == "not_found"
    files = await rig.connection.client.jetstream().object_store(rig.names.files_bucket)
    await files.put("ann/photo", b"\xff\xd8\xffphoto")
    await redeliver(rig, service)
    assert [reply["id"] for reply in await stored_replies(rig.js, rig.names, "ann")] == [refused["id"]]
    assert not rig.model.requests


async def test_delete_erases_every_trace_and_redelivered_input_brings_none_back(rig, monkeypatch):
    service, names = await rig.start(), rig.names
    files = await rig.connection.client.jetstream().object_store(names.files_bucket)
    for owner in ("ann", "anna"):
        await files.put(f"{owner}/photo", b"\xff\xd8\xff" + owner.encode() * 300_000)
    await rig.js.publish(names.dead("ann"), b'{"body": "secret"}')
    lose_acknowledgements(service, monkeypatch)
    for _ in range(17):
        await rig.answer("ann", "secret")
    assert await stored(rig.js, names.snapshot_stream, ">")
    await rig.answer("ann", [{"type": "object", "name": "ann/photo"}])
    await rig.ask("ann", "", metadata={"secret": True})
    rig.publish("chat", {"id": "routed", "sender_id": "ann", "content": "secret"})
    await rig.reply("routed")
    assert (await rig.ask("ann", type="delete", id="gone"))["status"] == "ok"
    asked = len(rig.model.requests)
    await redeliver(rig, service)

    assert len(rig.model.requests) == asked
    assert [json.loads(one.data)["in_reply_to"] for one in await stored(rig.js, names.outbox_stream, ">")] == [["gone"]]
    assert [item.type for item in await journal_items(rig.js, names, "ann")] == ["deleted", "replied"]
    assert await rig.js.subjects(names.journal_stream, names.journal("*")) == {names.journal("ann"): 2}
    assert not await stored(rig.js, names.snapshot_stream, ">") + await stored(rig.js, names.dead_stream, ">")
    assert [info.name for info in await files.list()] == ["anna/photo"]
    assert len(await rig.js.subjects(f"OBJ_{names.files_bucket}", ">")) == 2
    assert await rig.answer("ann", "hello") == "heard hello"


async def test_a_redelivered_delete_spares_the_session_that_began_after_it(rig, monkeypatch):
    service = await rig.start()
    lose_acknowledgements(service, monkeypatch)
    await rig.answer("ann", "old")
    await rig.ask("ann", type="delete", id="m1")
    await rig.answer("ann", "new", id="m2")
    await redeliver(rig, service)
    assert await rig.answer("ann", "newer", id="m3") == "heard new|newer"
    await until(rig.inbox_is_empty)
    assert not any((await audit(rig.js, rig.names, {"ann": ["m1", "m2", "m3"]}, [])).values())


async def test_input_that_comes_again_after_its_id_is_forgotten_is_not_run_again(rig, monkeypatch):
    monkeypatch.setattr("natter.session.state.REMEMBERED_IDS", 2)
    service = await rig.start()
    lose_acknowledgements(service, monkeypatch)
    for word in ("one", "two", "three"):
        await rig.answer("ann", word, id=word)
    await redeliver(rig, service)
    assert len(rig.model.requests) == 3
    assert [json.loads(letter["body"])["id"] for letter in await until(lambda: rig.dead)] == ["one"]
