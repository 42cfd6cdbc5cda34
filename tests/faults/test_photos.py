"""A replica holds images by reference, and nobody outside can tell."""

import asyncio
import json
import os

from natter import Image, ToolResult, tool
from natter.testing import call
from tests.rig import until


def png(size=30_000):
    return b"\x89PNG\r\n\x1a\n" + os.urandom(size)


def said(image):
    return [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": image.url}}]


def urls_in(messages):
    return [part.url for message in messages for part in message.content if isinstance(part, Image)]


async def test_requests_hold_the_newest_photos_and_a_session_none(rig):
    photos, limits = [Image.from_bytes(png(200_000)) for _ in range(6)], {"request_image_bytes": 900_000}
    rig.model.script = lambda _: "Nice."
    service = await rig.start(limits=limits)
    for photo in photos:
        await rig.answer("ann", said(photo))
    await until(lambda: 0 < service.sessions.size_bytes < 100_000)
    await rig.stop(service)
    await rig.start(limits=limits)
    await rig.answer("ann", "And the last one?")

    request = json.dumps(rig.model.requests[-1])
    assert [photo.url in request for photo in photos] == [False] * 3 + [True] * 3
    assert request.count("An older image was here") == 3
    page = await rig.api("history", "ann")
    assert page["has_more"] and page["entries"][0]["message"]["content"][1]["url"] == photos[0].url


async def test_hooks_events_and_replies_see_ordinary_images(rig):
    photo, shots, seen = Image.from_bytes(png()), [Image.from_bytes(png()) for _ in range(2)], {}
    second_is_done = asyncio.Event()

    @tool(read_only=True)
    async def camera(number: int) -> ToolResult:
        """Takes a photo."""
        if number == 0:
            await second_is_done.wait()
        return ToolResult([shots[number]], terminate=True)

    class Watch:
        async def before_run(self, run, start):
            seen["run"] = urls_in(start.prompt)

        async def before_request(self, run, request):
            seen["request"] = urls_in(request.messages)

        async def after_turn(self, run, turn):
            seen["turn"] = urls_in(turn.results)

        async def before_summary(self, run, request):
            seen["summary"] = urls_in(request.messages)
            return "Photos."

        async def on_event(self, event):
            if event.type == "tool_execution_end":
                second_is_done.set()

    rig.model.script = lambda _: call("camera", {"number": 0}) + call("camera", {"number": 1})
    await rig.start(python_tools=[camera], hooks=[Watch()])
    reply = await rig.ask("ann", said(photo))
    await rig.ask("ann", type="compact")

    urls = [shot.url for shot in shots]
    assert [part["url"] for part in reply["content"]] == urls == seen["turn"]
    assert seen["run"] == seen["request"] == seen["summary"][:1] == [photo.url]
    events = json.dumps(rig.events)
    assert all(url in events for url in urls) and "natter-journal" not in events


async def test_albums_take_turns_and_hold_up_no_one_else(rig, monkeypatch):
    monkeypatch.setattr("natter.bus.files._IN_MEMORY_BYTES", 50_000)
    at_the_model, go_on = [], asyncio.Event()

    async def model(request):
        if "data:image" in json.dumps(request):
            at_the_model.append(request)
            await go_on.wait()
        return "Nice."

    rig.model.script = model
    await rig.start(limits={"image_bytes": 400_000})
    files = await rig.connection.client.jetstream().object_store(rig.names.files_bucket)
    albums = {f"user{n}": [f"user{n}/{m}.png" for m in range(3)] for n in range(6)}
    for name in (name for album in albums.values() for name in album):
        await files.put(name, png())
    parts = {sender: [{"type": "object", "name": name} for name in album] for sender, album in albums.items()}
    broken = rig.send("eve", [{"type": "object", "name": "eve/missing.png"}])
    ids = [rig.send(sender, album) for sender, album in parts.items()]
    await until(lambda: len(at_the_model) == 2 and sum(e["type"] == "message_end" for e in rig.events) == 6)

    assert await rig.answer("bob", "hello") == "Nice." and len(at_the_model) == 2
    ids += [rig.send(sender, album) for sender, album in parts.items() for _ in range(2)]
    go_on.set()
    assert {(await rig.reply(one))["status"] for one in ids} == {"ok"}
    assert (await rig.reply(broken))["error"]["code"] == "not_found"


async def test_a_long_journal_of_photos_is_read_whole_with_little_read_ahead(rig, monkeypatch):
    monkeypatch.setattr("natter.bus.journal._READ_AHEAD_BYTES", 80_000)
    monkeypatch.setattr("natter.bus.journal._READ_ALONE", 2)
    photos = [Image.from_bytes(png(10_000)) for _ in range(20)]
    await rig.start()
    for photo in photos:
        await rig.answer("ann", said(photo))
    messages = [entry["message"] for entry in (await rig.api("history", "ann"))["entries"]]
    assert [message["content"][1]["url"] for message in messages[::2]] == [photo.url for photo in photos]
