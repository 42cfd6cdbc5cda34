from natter import ToolContext, tool
from natter.demo import cards
from natter.testing import call, fail, say
from tests.gateways.http.door import read_until
from tests.rig import text_of

THREAD = "/v1/threads/t1"


async def test_a_message_is_answered_and_kept_in_its_thread(rig, door):
    await rig.start()
    await door.start()

    answer = await door.request("POST", f"{THREAD}/messages", "ann", {"content": "hello", "id": "m1"})

    assert answer.status == 200
    assert answer.body | {"_subject": rig.names.reply("ann")} == await rig.reply("m1")
    assert text_of(answer.body) == "heard hello"
    assert [one["thread_id"] for one in (await door.request("GET", "/v1/threads")).body["threads"]] == ["t1"]
    assert (await door.request("GET", THREAD)).body["running"] is False
    assert (await door.request("GET", f"{THREAD}/stats")).body["user_messages"] == 1
    assert (await door.request("GET", f"{THREAD}/schedules")).body["schedules"] == []
    assert (await door.request("GET", "/v1/memory")).body["memories"] == []
    page = (await door.request("GET", f"{THREAD}/history?latest=true&limit=1")).body
    assert ([text_of(entry["message"]) for entry in page["entries"]], page["has_more"]) == (["heard hello"], True)
    assert (await door.request("POST", f"{THREAD}/commands", "ann", {"type": "name", "name": "Hi"})).status == 200
    assert (await door.request("GET", THREAD)).body["name"] == "Hi"


async def test_a_message_is_streamed_to_its_sender_and_to_a_follower(rig, door):
    await rig.start()
    await door.start()

    async with door.stream("GET", f"{THREAD}/events") as followed:
        async with door.stream("POST", f"{THREAD}/messages", "ann", {"content": "hello"}) as frames:
            own = [frame async for frame in frames]
        seen = await read_until(followed, {"kind": "answer"})

    assert own[-1] == seen[-1] and own[-1].id
    for frames in own, seen:
        assert "".join(frame.data.get("delta", "") for frame in frames) == "heard hello"


async def test_open_routes_need_no_login(door):
    await door.start()

    assert [(await door.request("GET", path, None))[:2] for path in ("/healthz", "/readyz")] == [(200, "ok\n")] * 2
    assert "/v1/threads/{thread}/messages" in (await door.request("GET", "/openapi.json", None)).body["paths"]
    assert (await door.request("GET", "/nothing", None)).refusal == (404, "not_found")
    assert (await door.request("GET", "/v1/threads", None)).refusal == (401, "unauthorized")


async def test_no_route_shows_what_a_guard_has_taken_out(rig, door):
    card = "4111 1111 1111 1111"

    @tool
    def account(value: str, context: ToolContext) -> str:
        """Finds an account."""
        context.progress(f"found {card}")
        raise ValueError(f"{card} is closed")

    turn = [
        call("account", {"value": card}, text=f"Looking up {card}.", reasoning=card),
        fail(503, f"could not finish {card}", {"retry-after": "0"}),
        say(f"It is {card}.", reasoning=card),
    ]
    rig.model.script = turn * 3
    await rig.start([account], hooks=[cards], agent={"show_reasoning": True})
    await door.start()
    asked = {"role": "user", "content": f"Is it {card}?", "parts": [{"type": "text", "text": f"Is it {card}?"}]}
    posts = {
        f"{THREAD}/messages": {"content": asked["content"]},
        "/v1/ai-sdk": {"id": "t1", "messages": [asked | {"id": "m2"}]},
        "/v1/ag-ui": {"threadId": "t1", "runId": "r1", "messages": [asked | {"id": "m3"}]},
    }

    shown = []
    async with door.stream("GET", "/v1/events") as followed:
        for path, body in posts.items():
            async with door.stream("POST", path, "ann", body) as frames:
                shown += [[frame.data async for frame in frames], await read_until(followed, {"kind": "answer"})]
    shown += [(await door.request("GET", path)).body for path in (f"{THREAD}/history", "/v1/ai-sdk/t1/messages")]

    assert all("It is [card number]." in repr(one) for one in shown)
    assert "4111 1" not in repr([shown, [(await door.request("GET", path)).body for path in ("/v1/threads", THREAD)]])


async def test_no_route_shows_a_note_even_if_the_provider_quotes_it(rig, door):
    statuses = iter([503, 422])
    rig.model.script = lambda request: fail(next(statuses), f"bad input: {request['messages']}")
    await rig.start(llm={"retry_wait_s": 0.01})
    await door.start()

    async with door.stream("GET", f"{THREAD}/events") as followed:
        await rig.ask("ann", "Give no discount.", channel="control", type="append", role="note", thread_id="t1")
        answer = await door.request("POST", f"{THREAD}/messages", "ann", {"content": "hello"})
        seen = [frame.data for frame in await read_until(followed, {"kind": "answer"})]
    paths = "/v1/threads", THREAD, f"{THREAD}/history", "/v1/ai-sdk/t1/messages"
    pages = [await door.request("GET", path) for path in paths]

    assert [page.status for page in pages] == [200] * 4 and "no discount" in str(rig.model.requests)
    assert seen[-1]["error"]["code"] == "llm_rejected" and any(one.get("type") == "llm_retry" for one in seen)
    assert "no discount" not in repr([answer.body, seen, [page.body for page in pages], rig.events, rig.replies])
