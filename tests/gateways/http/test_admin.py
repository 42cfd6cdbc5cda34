"""The operators' routes: the console's inbox, conversations and overview."""

import asyncio
import datetime

import pytest
from structlog.testing import capture_logs

from natter import Deferred, tool
from natter.bus.index import Index
from natter.runtime.store import JetStreamStore
from natter.testing import fail
from tests.gateways.http.door import read_until
from tests.rig import text_of, until

ANN = "/senders/ann/threads/t"
FEW = {"partitions": 2}


@tool
def refund(value: str) -> str:
    """Pays back."""
    return f"paid {value}"


@tool
def book(value: str) -> str:
    """Books a table."""
    return "booked"


@tool
def ticket(value: str) -> Deferred:
    """Opens a ticket."""
    return Deferred("Ticket 7 is open.")


class Desk:
    """The operator "desk" at a gateway."""

    def __init__(self, door):
        self.door, self.token = door, door.token("desk", scope="natter:operate")

    async def request(self, method, path, body=None):
        return await self.door.request(method, f"/v1/admin{path}", body=body, token=self.token)

    async def get(self, path):
        answer = await self.request("GET", path)
        assert answer.status == 200, answer.body
        return answer.body

    async def command(self, path, kind, **fields):
        answer = await self.request("POST", f"{path}/commands", {"type": kind} | fields)
        assert answer.status == 200, answer.body
        return answer.body

    async def pages(self, path, key):
        pages = [await self.get(path)]
        while cursor := pages[-1]["next"]:
            pages.append(await self.get(f"{path}&cursor={cursor}"))
        return [page[key] for page in pages]

    async def listed(self, path, key="conversations"):
        return [[f"{one['sender_id']}/{one['thread_id']}" for one in page] for page in await self.pages(path, key)]

    def stream(self, path):
        return self.door.stream("GET", f"/v1/admin{path}", token=self.token)


@pytest.fixture
async def desk(door):
    return Desk(await door.start())


@pytest.fixture
def audit():
    with capture_logs() as logged:
        yield lambda: [line for line in logged if line["event"] == "audit" and "user" in line]


async def start(rig):
    tools = {"operator_approval": ["refund"], "approval": ["book"]}
    return await rig.start([refund, book, ticket], nats=FEW, tools=tools)


async def test_the_inbox_has_what_waits_for_an_operator_through_a_crash_and_a_reindex(rig, desk):
    replica = await start(rig)
    for sender, name in ("ann", "refund"), ("bob", "book"), ("cy", "ticket"), ("di", "refund"):
        rig.send(sender, f"call {name} 5", thread_id="t")
        await rig.event("tool_call_waiting" if name == "ticket" else "tool_approval_requested", sender_id=sender)
    await desk.command("/senders/eve/threads/default", "pause")
    ann, cy, _, eve = before = (await desk.get("/inbox"))["threads"]

    assert await desk.listed("/inbox?limit=2", "threads") == [["ann/t", "cy/t"], ["di/t", "eve/default"]]
    assert [(one["tool_name"], one["arguments"]) for one in ann["approvals"]] == [("refund", {"value": "5"})]
    assert (cy["calls"][0]["note"], eve["paused"], eve["unanswered"]) == ("Ticket 7 is open.", True, False)
    await rig.crash(replica, forget=True)
    await start(rig)
    await rig.answer("ann", "any news?", thread_id="t")
    assert (await desk.get("/inbox"))["threads"] == before

    await rig.js.purge(rig.names.index_stream, rig.names.flag("waiting", "cy.t"))
    await Index(rig.js, rig.names).put(rig.names.flag("waiting", "gone.t"), b"{}")
    await JetStreamStore(rig.js, rig.names).reindex()
    assert await desk.listed("/inbox?", "threads") == [["ann/t", "di/t", "eve/default", "cy/t"]]

    await desk.command(ANN, "approve", call_id=ann["approvals"][0]["call_id"], approved=False)
    await desk.command("/senders/cy/threads/t", "resolve", call_id=cy["calls"][0]["call_id"], content="Done.")
    await desk.command("/senders/eve/threads/default", "unpause")
    await rig.ask("di", type="delete")
    assert await rig.js.subjects(rig.names.index_stream, rig.names.index("flag.>")) == {}


async def test_the_inbox_is_live_and_a_correction_is_run_and_audited_under_the_tokens_name(rig, desk, audit):
    await start(rig)

    async with desk.stream("/inbox/events") as frames:
        assert (await anext(frames)).data == {"threads": [], "next": None}
        asked = rig.send("ann", "call refund 500", thread_id="t")
        [waiting] = (await anext(frames)).data["threads"]
        decision = {"call_id": waiting["approvals"][0]["call_id"], "approved": True, "by": "the boss", "id": "d"}
        await desk.command(ANN, "approve", arguments={"value": "50"}, **decision)
        assert (await anext(frames)).data["threads"] == []

    assert "paid 50" in text_of(await rig.reply(asked)) and "paid 500" not in text_of(await rig.reply(asked))
    [step] = [step for step in (await desk.get(f"{ANN}/timeline"))["steps"] if step["kind"] == "tool"]
    assert (step["by"], step["arguments"], step["corrected_from"]) == ("desk", {"value": "50"}, {"value": "500"})
    told = [(line["user"], line["action"], line["session_id"], line["thread_id"]) for line in audit()]
    assert told == [("desk", "command", "ann", "t"), ("desk", "read", "ann", "t")]
    assert (audit()[0]["command"], audit()[0]["message_id"]) == ("approve", "d") and "50" not in str(audit())


async def test_a_viewing_is_audited_once_however_often_it_is_refreshed(rig, door, desk, audit, monkeypatch):
    await start(rig)
    other = door.token("kim", scope="natter:operate")

    for path in f"{ANN}/history", f"{ANN}/history", "/senders/bob/threads/t/history", f"{ANN}/history":
        await desk.get(path)
    await door.request("GET", f"/v1/admin{ANN}/history", token=other)
    monkeypatch.setattr("natter.client.admin._SAME_READ_S", 0)
    await desk.get(f"{ANN}/history")

    told = [(line["user"], line["session_id"]) for line in audit()]
    assert told == [("desk", "ann"), ("desk", "bob"), ("kim", "ann"), ("desk", "ann")]


async def test_a_person_watches_a_thread_takes_it_over_and_hands_it_back(rig, desk):
    await start(rig)

    async def is_unanswered():
        return [one["unanswered"] for one in (await desk.get("/inbox"))["threads"]]

    async with desk.stream(f"{ANN}/events") as frames:
        await rig.answer("ann", "hello", thread_id="t")
        assert text_of((await read_until(frames, {"kind": "answer"}))[-1].data) == "heard hello"
    await desk.command(ANN, "pause")
    await rig.ask("ann", "anyone?", thread_id="t")
    await desk.command(ANN, "append", role="note", content="Give no discount.")
    assert ((await desk.get(ANN))["paused"], await is_unanswered()) == (True, [True])
    await desk.command(ANN, "append", role="assistant", content="A person here.")
    assert await is_unanswered() == [False]
    await desk.command(ANN, "unpause")
    rig.model.script = ["You are welcome."]
    await rig.answer("ann", "thanks", thread_id="t")

    pages = await desk.pages(f"{ANN}/timeline?limit=1", "steps")
    said = [(step["text"], step["by"]) for page in pages[::-1] for step in page if step["kind"] == "message"]
    assert len(pages) > 1 and [text for text, _ in said[::4]] == ["hello", "thanks"]
    assert said[3] == ("A person here.", "desk") and said[2][0].endswith("Give no discount.")
    assert "Give no discount." not in str(await desk.get(f"{ANN}/history"))
    assert "Give no discount." in str((await desk.get(f"{ANN}/explanation"))["request"]["messages"])
    assert (await desk.get(f"{ANN}/stats"))["user_messages"] == 3


async def test_conversations_are_listed_once_each_and_found_by_sender_thread_and_flag(rig, desk, monkeypatch):
    await start(rig)
    for sender, thread in ("ann", "default"), ("bob", "t"), ("gone", "t"), ("ann", "a.b"), ("ann", "t"), ("ann", "t"):
        rated = await rig.ask(sender, "hi", thread_id=thread)
    await rig.ask("ann", type="feedback", entry_id=rated["entry_id"], score=-1, comment="<b>no</b>", thread_id="t")
    await rig.ask("gone", type="delete")
    rig.model.script = [fail(400)]
    await rig.ask("bob", "again", thread_id="t")

    assert await desk.listed("/conversations?limit=2") == [["bob/t", "ann/t"], ["ann/a.b", "ann/default"]]
    assert await desk.listed("/conversations?sender=ann&limit=2") == [["ann/t", "ann/a.b"], ["ann/default"]]
    for query, expected in {
        "sender=ann&thread=t": [("ann", "heard hi|hi", None)],
        "sender=bob": [("bob", "again", None)],
        "flag=feedback": [("ann", "<b>no</b>", None)],
        **{query: [] for query in ("sender=gone", "sender=*", "sender=ann&thread=*", "sender=an")},
    }.items():
        found = (await desk.get(f"/conversations?{query}"))["conversations"]
        assert [(one["sender_id"], one["text"], one["code"]) for one in found] == expected, query
    assert [one["code"] for one in (await desk.get("/conversations?flag=error"))["conversations"]] == ["llm_rejected"]
    for query in "thread=t", "flag=error&sender=ann", "flag=all", "cursor=soon", "cursor=-1", "limit=201":
        assert (await desk.request("GET", f"/conversations?{query}")).refusal == (400, "invalid_message"), query
    assert (await desk.request("GET", "/senders/gone/threads/t/timeline")).refusal == (404, "not_found")

    monkeypatch.setattr("natter.reports.conversations._RECORDS_AT_ONCE", 2)
    monkeypatch.setattr("natter.reports.conversations._RECORDS_A_PAGE", 2)
    short_pages = await desk.listed("/conversations?")
    assert [] in short_pages and [one for page in short_pages for one in page] == [
        "bob/t",
        "ann/t",
        "ann/a.b",
        "ann/default",
    ]


async def test_the_overview_shows_tool_servers_and_usage_and_works_with_no_replica(rig, desk):
    await rig.serve_tools(refund, book)
    nobody = {"name": "nobody", "subject": f"mcp.{rig.prefix}.nobody"}
    replica = await rig.start(nats=FEW, mcp=[*rig.sections()["mcp"], nobody])
    await rig.answer("ann", "hi")

    async def tool_servers():
        return (await desk.get("/status"))["replicas"][0]["tool_servers"]

    servers = await until(tool_servers)
    assert [(one["name"], one["tools"], bool(one["problem"])) for one in servers] == [
        ("server0", 2, False),
        ("nobody", 0, True),
    ]
    await rig.stop(replica)
    await rig.js.publish(rig.names.chat("ann"), b"anyone?")
    status, usage = await desk.get("/status"), await desk.get("/usage?by=model&by=agent")
    assert (status["replicas"], sum(one["waiting"] for one in status["partitions"])) == ([], 1)
    assert [(row["day"], row["model"], row["turns"]) for row in usage["rows"]] == [(None, "scripted", 1)]
    since, to = map(datetime.date.fromisoformat, (usage["since"], usage["until"]))
    assert (to - since).days == 29 and await desk.listed("/conversations?") == [["ann/default"]]
    assert (await desk.request("GET", "/usage?since=1999-01-01")).refusal == (400, "invalid_message")
    assert (await desk.get("/me"))["user"] == "desk"


async def test_dead_letters_are_paged_and_replayed_once(rig, desk, audit):
    await start(rig)
    for body in "one", "two", "x" * 5000:
        rig.publish("chat", body.encode())
    await until(lambda: len(rig.dead) == 3)
    await until(rig.inbox_is_empty)

    pages = await desk.pages("/dead-letters?limit=2", "letters")
    assert [[one["number"] for one in page] for page in pages] == [[3, 2], [1]] and len(pages[0][0]["body"]) < 2100
    assert (await desk.request("POST", "/dead-letters/2/replay")).refusal == (400, "invalid_message")
    replayed = (await desk.request("POST", "/dead-letters/2/replay?sender=ann")).body
    assert text_of(await rig.reply(replayed["id"])) == "heard two"
    assert (await desk.request("POST", "/dead-letters/2/replay?sender=ann")).refusal == (404, "not_found")
    assert [one["number"] for one in (await desk.get("/dead-letters"))["letters"]] == [3, 1]
    told = [(line["user"], line["letter"], line["outcome"]) for line in audit()]
    assert told == [("desk", 2, "invalid_message"), ("desk", 2, "ok"), ("desk", 2, "not_found")]


async def test_an_operator_commands_a_sender_whom_no_user_may_speak_as(rig, door, desk):
    await start(rig)

    await desk.command("/senders/synadia%3Abot/threads/default", "pause")

    assert await desk.listed("/inbox?", "threads") == [["synadia:bot/default"]]
    assert (await door.request("GET", "/v1/threads", "synadia:bot")).refusal == (401, "unauthorized")


async def test_where_natter_has_not_run_every_list_says_so_at_once(desk):
    for path in "/inbox", "/inbox/events", "/conversations", "/status", "/dead-letters", "/usage", f"{ANN}/timeline":
        assert (await asyncio.wait_for(desk.request("GET", path), 20)).refusal == (503, "busy"), path
