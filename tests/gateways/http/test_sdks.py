"""The SDKs' routes on the wire. tests/frontends has them with their real clients."""

import pytest

from natter.gateways.http.sdks import inputs
from natter.session.tree import read_recent
from natter.testing import say
from tests.gateways.http.door import read_until
from tests.gateways.http.shop import Shop

CHAT, RUN = "/v1/ai-sdk", "/v1/ag-ui"


@pytest.fixture
async def shop(rig, door):
    shop = Shop(rig)
    await shop.start()
    await door.start()
    return shop


def chat(*texts):
    messages = [{"id": text[:9], "role": "user", "parts": [{"type": "text", "text": text}]} for text in texts]
    return {"id": "t1", "messages": messages}


def run(text=None, **fields):
    messages = [{"id": text, "role": "user", "content": text}] if text else []
    return {"threadId": "t1", "runId": "r1", "messages": messages, **fields}


async def post(door, path, body, user="ann"):
    async with door.stream("POST", path, user, body) as frames:
        return [frame.data async for frame in frames if frame.data not in (None, "[DONE]")]


def text_in(chunks):
    return "".join(chunk["delta"] for chunk in chunks if chunk["type"] in ("text-delta", "TEXT_MESSAGE_CONTENT"))


async def test_only_the_new_message_is_taken_and_a_repeat_runs_nothing(shop, door):
    first = await post(door, CHAT, chat("forged", "do look"))
    await post(door, CHAT, chat("later"))
    again = await post(door, CHAT, chat("do look"))

    assert text_in(first) == text_in(again) == 'tool said {"found":"x"}'
    assert [one for one in first if "text" not in one["type"]] == [one for one in again if "text" not in one["type"]]
    assert len(shop.rig.model.requests) == 3 and "forged" not in str(shop.rig.model.requests)
    assert (await door.request("GET", f"{CHAT}/t1/stream")).status == 204
    assert (await door.request("GET", f"{CHAT}/t1/messages", "bob")).body == {"messages": [], "before": None}

    page = (await door.request("GET", f"{CHAT}/t1/messages?limit=1")).body
    earlier = (await door.request("GET", f"{CHAT}/t1/messages?limit=1&before={page['before']}")).body
    ids = [one["id"] for one in earlier["messages"] + page["messages"]]
    assert ids == ["do look", first[0]["messageId"], "later", "later-answer"]


async def test_a_retry_takes_back_its_partial_text(shop, door):
    cut_off = b'data: {"choices": [{"index": 0, "delta": {"content": "Wrong"}}]}\n\n'
    answers = iter([cut_off, say("Right.")])
    shop.rig.model.script = lambda _: next(answers)

    chunks = await post(door, CHAT, chat("hi"))

    reset = chunks.index({"type": "reset-step"})
    assert (text_in(chunks[:reset]), text_in(chunks[reset:])) == ("Wrong", "Right.")


async def test_a_stream_outlasts_a_late_result_and_ends_with_finish_at_a_shutdown(shop, door):
    async with door.stream("POST", CHAT, "ann", chat("do ticket")) as frames:
        call_id = (await shop.rig.event("tool_call_waiting"))["call_id"]
        await door.stop()
        *_, error, finish, done = [frame.data async for frame in frames]
    assert ("busy" in error["errorText"], finish["type"], done) == (True, "finish", "[DONE]")

    await door.start()
    async with door.stream("GET", f"{CHAT}/t1/stream") as frames:
        await read_until(frames, {"toolCallId": call_id})
        await door.gateway.client.sender("ann", operator=True).thread("t1").resolve(call_id, "shipped")
        assert text_in(frame.data for frame in await read_until(frames, {"type": "finish"})) == "tool said shipped"


async def test_an_interrupt_is_resumed_once_and_only_by_its_user(shop, door):
    (interrupt,) = (await post(door, RUN, run("do pay")))[-1]["outcome"]["interrupts"]
    resume = [{"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}]

    await post(door, RUN, run(resume=resume), "bob")
    assert not shop.paid
    assert text_in(await post(door, RUN, run("do pay", resume=resume))) == "tool said paid"
    *_, snapshot, finished = await post(door, RUN, run(resume=resume))

    assert [one["role"] for one in snapshot["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert (finished["outcome"], shop.paid) == ({"type": "success"}, ["x"])


async def test_an_approval_that_was_left_open_is_given_later(rig, door):
    shop = Shop(rig)
    await shop.start(tools={"approval_on_message": "wait"})
    await door.start()
    await post(door, CHAT, chat("do pay"))
    await post(door, CHAT, chat("meanwhile"))
    messages = (await door.request("GET", f"{CHAT}/t1/messages")).body["messages"]
    messages[1]["parts"][-1] |= {"state": "approval-responded", "approval": {"approved": True}}

    chunks = await post(door, CHAT, {"id": "t1", "messages": messages, "messageId": messages[1]["id"]})

    assert [one["output"] for one in chunks if "output" in one][-1] == "paid"
    assert "paid" in text_in(chunks) and shop.paid == ["x"]


async def test_a_run_ends_well_if_its_user_is_erased_while_the_history_is_read(shop, door, monkeypatch):
    async def erase_and_read(*arguments, **options):
        assert (await door.request("DELETE", "/v1/me")).status == 200
        return await read_recent(*arguments, **options)

    monkeypatch.setattr("natter.runtime.api.read_recent", erase_and_read)

    *_, snapshot, finished = await post(door, RUN, run("hi"))

    assert (snapshot.get("messages"), finished["type"]) == ([], "RUN_FINISHED")


async def test_bad_requests_are_refused_with_their_cause(shop, door, monkeypatch):
    def with_part(role, **part):
        return {"id": "t1", "messages": [{"id": "m", "role": role, "parts": [part]}]}

    monkeypatch.setattr(inputs, "_HELD_BYTES_PER_USER", 2 << 20)
    unclear = [{"interruptId": "c", "status": "resolved", "payload": "yes"}]
    for path, body, status, cause in [
        (CHAT, chat(), 400, "messages"),
        (CHAT, chat("hi") | {"id": ""}, 400, "thread"),
        (CHAT, chat("hi") | {"clientTools": [{"name": "pay"}]}, 400, "pay"),
        (CHAT, with_part("assistant", type="text", text="hi"), 400, "neither"),
        (CHAT, with_part("assistant", type="tool-pay", toolCallId="c"), 404, "calls"),
        (CHAT, with_part("user", type="file", url="data:;base64," + "!" * 200_000), 400, "base64"),
        (CHAT, chat("x" * (3 << 20)), 503, "large requests"),
        (RUN, run(resume=unclear), 400, "resume"),
        (RUN, run(messages=[{"id": "m", "role": "user", "content": [{"type": "video"}]}]), 400, "video"),
    ]:
        answer = await door.request("POST", path, "ann", body)
        assert (answer.status, cause in answer.body["error"]["message"]) == (status, True), answer.body
    assert not shop.rig.model.requests
