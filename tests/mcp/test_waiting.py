"""Questions, tasks and users' credentials, between the service and a server that answers on NATS itself."""

import json
import types

import pytest
from mcp_types import _v2026_07_28 as official

from natter.agent.questions import Continuation
from natter.agent.state import ResultAwaited
from natter.testing import call
from tests.faults.audit import stored
from tests.mcp.test_client import DONE, error, server  # noqa: F401
from tests.rig import text_of, until

FORM = {
    "type": "object",
    "properties": {"guests": {"type": "integer", "minimum": 1}, "seat": {"enum": ["in", "out"], "default": "in"}},
    "required": ["guests"],
}
GUESTS = {"method": "elicitation/create", "params": {"message": "For how many?", "requestedSchema": FORM}}
LINK = {"mode": "url", "message": "Pay the deposit.", "url": "https://pay.example/7"}


def asks(state=None, **requests):
    return {"result": {"resultType": "input_required", "inputRequests": requests, "requestState": state}}


def link(url=LINK["url"]):
    return {"method": "elicitation/create", "params": LINK | {"url": url}}


@pytest.fixture
def start(rig, server):  # noqa: F811
    def script(request):
        last = request["messages"][-1]
        return call("buy", {}) if last["content"] == "buy" else f"heard {json.dumps(last['content'])}"

    rig.model.script = script
    return lambda **more: rig.start(mcp=[{"name": "shop", "subject": server.subject}], nats={"partitions": 1}, **more)


@pytest.fixture
def shop(server):  # noqa: F811
    return server


@pytest.fixture
def task(shop):
    task = {"taskId": "t1", "status": "working", "pollIntervalMs": 100}
    shop.on_call = lambda params: {"result": task | {"resultType": "task"}}
    shop.on_other = lambda request: {"result": task if request["method"] == "tasks/get" else {}}
    return task


async def question(rig, number):
    return await until(lambda: next((e for e in rig.events if e.get("question", {}).get("number") == number), None))


async def answer(rig, event, action="accept", **fields):
    return await rig.ask("ann", type="resolve", call_id=event["call_id"], content={"action": action, **fields})


async def journal(rig):
    return b"".join(one.data for one in await stored(rig.js, rig.names.journal_stream, rig.names.journal("ann")))


async def test_questions_are_asked_in_turn_and_outlast_a_crash(rig, shop, start):
    shop.on_call = lambda params: DONE if "requestState" in params else asks("sealed", who=GUESTS, pay=link())
    service = await start()
    sent = rig.send("ann", "buy")
    first = await question(rig, 1)
    assert (first["waits_for"], first["question"]["server"], first["question"]["schema"]) == ("input", "shop", FORM)
    await until(rig.inbox_is_empty)
    await rig.crash(service, forget=True)
    await start()
    assert (await rig.api("state", "ann"))["waiting_calls"][0]["question"] == first["question"]

    for content, cause in [({"guests": 0}, "guests"), ({}, "guests"), ({"guests": 2, "x": 1}, "no field 'x'")]:
        assert cause in (await answer(rig, first, content=content))["error"]["message"]
    assert "a question takes" in (await answer(rig, first, "maybe"))["error"]["message"]
    assert (await answer(rig, first, content={"guests": "4"}, number=1))["status"] == "ok"
    second = await question(rig, 2)
    assert second["question"] == {"number": 2, "server": "shop", **LINK}
    assert (await answer(rig, first, content={"guests": 4}, number=1))["error"]["code"] == "not_found"
    await answer(rig, second, "decline")

    assert "done" in text_of(await rig.reply(sent))
    asked, retried = shop.received("tools/call")
    official.CallToolRequest.model_validate(retried)
    assert retried["params"]["requestState"] == "sealed" and retried["params"]["inputResponses"] == {
        "who": {"action": "accept", "content": {"guests": 4, "seat": "in"}},
        "pay": {"action": "decline"},
    }
    assert len({one["params"]["_meta"]["natter/idempotencyKey"] for one in (asked, retried)}) == 2
    assert "sealed" not in json.dumps([rig.events, await rig.api("history", "ann")])


async def test_a_question_stays_open_while_the_chat_goes_on(rig, shop, start):
    shop.on_call = lambda params: DONE if len(shop.received("tools/call")) > 1 else links
    links = error(-32042, "log in", data={"elicitations": [LINK]})
    await start()
    rig.send("ann", "buy")
    event = await question(rig, 1)
    assert "hello" in await rig.answer("ann", "hello")

    await answer(rig, event)

    assert "done" in text_of(await until(lambda: next((one for one in rig.replies if one.get("cause")), None)))
    assert "inputResponses" not in shop.received("tools/call")[1]["params"]


async def test_what_cannot_be_asked_or_is_not_answered_ends_the_call(rig, shop, start):
    await start(tools={"approval_timeout_s": 0.1})
    for given, told in [
        (asks(go=link("javascript:alert(1)")), "not an http"),
        (asks(go={"method": "sampling/createMessage"}), "sampling/createMessage"),
        (asks("x" * 200_000, who=GUESTS), "over 131072 bytes"),
        (asks(**dict.fromkeys(map(str, range(21)), GUESTS)), "more than 20 questions"),
        (asks(who=GUESTS), "did not answer"),
    ]:
        shop.on_call = lambda params, given=given: given
        assert told in await rig.answer("ann", "buy")
    shop.on_call = lambda params: DONE if params.get("requestState") == "later" else asks("later")
    assert "done" in await rig.answer("ann", "buy")


async def test_a_task_is_polled_through_a_crash_without_writing_and_may_ask(rig, shop, start, task):
    service = await start(session={"idle_timeout_s": 0.05})
    sent = rig.send("ann", "buy")
    assert (await rig.event("tool_call_waiting"))["waits_for"] == "result"
    await until(lambda: shop.received("tasks/get"))
    before = await journal(rig)
    await rig.crash(service, forget=True)
    polls = len(shop.received("tasks/get"))
    await start()
    await until(lambda: len(shop.received("tasks/get")) > polls + 1)
    assert await journal(rig) == before

    task |= {"status": "input_required", "inputRequests": {"who": GUESTS}}
    await answer(rig, await question(rig, 1), content={"guests": 2})
    [update] = await until(lambda: shop.received("tasks/update"))
    task |= {"status": "completed", **DONE}

    assert "done" in text_of(await rig.reply(sent))
    assert update["params"]["inputResponses"]["who"]["content"]["guests"] == 2
    assert len(shop.received("tools/call")) == 1 and not any(
        e.get("question", {}).get("number") == 2 for e in rig.events
    )


async def test_a_task_is_cancelled_by_an_abort_and_one_left_open_reports_its_failure(rig, shop, start, task):
    await start()
    rig.send("ann", "buy")
    await rig.event("tool_call_waiting")
    await rig.ask("ann", type="abort")
    assert (await until(lambda: shop.received("tasks/cancel")))[0]["params"]["taskId"] == "t1"

    rig.events.clear()
    rig.send("ann", "buy")
    await rig.event("tool_call_waiting")
    await rig.answer("ann", "hello")
    task |= {"status": "failed", **error(-32000, "sold out")}
    assert "sold out" in text_of(await until(lambda: next((one for one in rig.replies if one.get("cause")), None)))


def test_polls_thin_out_and_do_not_depend_on_when_they_are_worked_out():
    wait = ResultAwaited("c", "t", {}, 1e9, "result", continuation=Continuation({}, poll_s=1), since=1000)
    times = [wait.next_poll(0)]
    while times[-1] < 1000 + 86400:
        times.append(wait.next_poll(times[-1]))
    assert times[:3] == [1001, 1002, 1003] and times[-1] - times[-2] == 256 and len(times) < 450
    assert all(wait.next_poll(time - 0.5) == time for time in times)


async def test_the_users_token_goes_with_every_request_and_is_kept_nowhere(rig, shop, start, task):
    def tool_headers(run, call):
        return {"ann": {"Authorization": "Bearer s3cret/of-ann"}, "eve": {"X-Key": "a\r\nb"}}[run.sender_id]

    await start(hooks=[types.SimpleNamespace(tool_headers=tool_headers)])
    sent = rig.send("ann", "buy")
    await rig.event("tool_call_waiting")
    task |= {"status": "failed", **error(-32000, "s3cret/of-ann has expired")}

    assert "[hidden] has expired" in text_of(await rig.reply(sent))
    tokens = [(one.headers or {}).get("Authorization") for one in shop.messages if b"tools/list" not in one.data]
    assert tokens == ["Bearer s3cret/of-ann"] * 3
    assert "s3cret" not in json.dumps([rig.events, rig.model.requests]) + str(await journal(rig))
    assert "could not be had" in await rig.answer("bob", "buy")
    assert "not printable" in await rig.answer("eve", "buy")
    assert len(shop.received("tools/call")) == 1
