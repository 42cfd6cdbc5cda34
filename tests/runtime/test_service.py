import asyncio
import gc
import json

import pytest

from natter import ConfigError
from natter.testing import NatsServer, ToolServer, call, say
from tests.agents import Gate, look
from tests.rig import Rig, echo, text_of, until


async def test_a_message_is_answered_with_an_mcp_tool_and_then_acknowledged(rig):
    server = await rig.serve_tools(look)
    await rig.start()
    copies = await rig.collect("_INBOX.copy")

    reply = await rig.ask("ann@example.com", "call look x", id="m1", reply_to="_INBOX.copy", metadata={"tab": 2})

    assert reply["_subject"] == f"{rig.prefix}.reply.ann%40example%2Ecom"
    assert (reply["kind"], reply["role"], text_of(reply)) == ("answer", "assistant", "tool said look(x)")
    assert reply["metadata"] == {"m1": {"tab": 2}}
    assert server.calls[0].sender_id == "ann@example.com"
    await until(lambda: copies and copies[0]["id"] == reply["id"])
    await until(rig.inbox_is_empty)
    stored = await rig.js.subjects(rig.names.outbox_stream, ">")
    assert sum(stored.values()) == len(rig.events) + 1
    assert "".join(d["delta"] for d in rig.deltas if d["kind"] == "text") == "tool said look(x)"


async def test_every_way_to_name_a_sender_reaches_one_session_and_no_other(rig):
    await rig.start()

    for count, (subject, body) in enumerate(
        [
            ("chat.a%2Eb", b"1"),
            ("chat.a.b", b"2"),
            ("chat.%61%2eb", b"3"),
            ("chat", {"sender_id": "a.b", "text": "4"}),
            ("chat", {"sender_id": "a%2Eb", "text": "other"}),
        ],
        start=1,
    ):
        rig.publish(subject, body)
        await until(lambda count=count: len(rig.replies) == count)

    assert [text_of(reply) for reply in rig.replies[-2:]] == ["heard 1|2|3|4", "heard other"]


async def test_routed_messages_keep_their_order(rig):
    await rig.start()

    for n in range(20):
        rig.publish("chat", {"sender_id": 7, "id": n, "content": str(n), "mode": "follow_up"})

    assert text_of(await rig.reply("19")) == "heard " + "|".join(map(str, range(20)))


async def test_senders_of_one_partition_do_not_wait_for_each_other(rig):
    gate = Gate()
    await rig.start([gate.tool], nats={"partitions": 1})
    rig.send("ann", "call write x")
    await until(lambda: gate.started)

    assert await rig.answer("bob", "hi") == "heard hi"


async def test_the_same_id_starts_nothing_new_during_the_run_or_after_a_restart(rig):
    gate = Gate()
    service = await rig.start([gate.tool])
    rig.send("ann", "call write x", id="m1")
    await until(lambda: gate.started)
    rig.send("ann", "call write x", id="m1")
    await rig.ask("ann", type="name", name="a later input has been read")
    gate.open.set()
    first = await rig.reply("m1")
    await rig.stop(service)
    await rig.start([gate.tool])

    rig.send("ann", "different words", id="m1")

    await until(lambda: rig.replies.count(first) == 2)
    assert (gate.started, len(rig.model.requests), len(rig.replies)) == (["x"], 2, 3)


async def test_a_refusal_does_not_use_up_the_id(rig):
    gate = Gate()
    await rig.start([gate.tool])
    first = rig.send("ann", "call write x")
    await until(lambda: gate.started)

    rig.send("ann", "", id="m2")
    rig.send("ann", "now?", id="m2", mode="reject")
    await until(lambda: len(rig.replies) == 2)
    gate.open.set()
    await rig.reply(first)
    rig.send("ann", "now?", id="m2", mode="reject")
    await until(lambda: len(rig.replies) == 4)

    outcomes = [(r["kind"], r.get("error", {}).get("code")) for r in rig.replies if r["in_reply_to"] == ["m2"]]
    assert outcomes == [("refusal", "invalid_message"), ("refusal", "busy"), ("answer", None)]
    assert len({reply["id"] for reply in rig.replies}) == 4


async def test_interrupt_as_the_default_mode_aborts_the_run_and_cancels_the_mcp_call(rig):
    gate = Gate()
    await rig.serve_tools(gate.tool)
    await rig.start(agent={"default_mode": "interrupt"})
    first = rig.send("ann", "call write x")
    await until(lambda: gate.started)

    assert await rig.answer("ann", "never mind") == "heard call write x|never mind"

    assert (rig.replies[0]["in_reply_to"], rig.replies[0]["status"]) == ([first], "aborted")
    await until(lambda: gate.cancelled)


async def test_commands_kept_from_senders_work_on_the_control_subject(rig):
    await rig.start(agent={"chat_commands": ["abort"]})
    await rig.answer("a.b", "old")

    refused = await rig.ask("a.b", type="reset")
    rig.publish("control.a.b", {"id": "c1", "type": "reset"})

    assert "operator" in refused["error"]["message"]
    assert (await rig.reply("c1"))["kind"] == "command"
    assert await rig.answer("a.b", "new") == "heard new"


async def test_an_approval_waits_through_a_restart_and_holds_no_model_slot(rig):
    gate = Gate()
    gate.open.set()
    sections = {"tools": {"approval": ["write"]}, "limits": {"model_calls": 1}}
    service = await rig.start([gate.tool], **sections)
    first = rig.send("ann", "call write x")
    request = await rig.event("tool_approval_requested")
    assert await rig.answer("bob", "hi") == "heard hi"
    await rig.stop(service)
    await rig.start([gate.tool], **sections)

    state = await rig.api("state", "ann")
    assert (state["running"], state["run"]["message_ids"]) == (True, [first])
    assert state["pending_approvals"] == [{key: request[key] for key in state["pending_approvals"][0]}]
    assert not gate.started
    rig.send("ann", type="approve", call_id=request["call_id"], approved=True)
    assert text_of(await rig.reply(first)) == "tool said write(x)"


@pytest.mark.parametrize(
    ("subject", "body", "cause"),
    [
        ("chat", b'{"content": "whose?"}', "sender_id"),
        ("chat", b"plain", "JSON"),
        ("chat." + "x" * 257, b"hi", "256"),
        ("chat.%FF", b"hi", "UTF-8"),
    ],
)
async def test_input_with_no_usable_sender_becomes_a_dead_letter(rig, subject, body, cause):
    await rig.start()

    rig.publish(subject, body)

    [letter] = await until(lambda: rig.dead)
    assert cause in letter["reason"]
    assert (letter["subject"], letter["body"]) == (f"{rig.prefix}.{subject}", body.decode())
    await until(rig.inbox_is_empty)


@pytest.mark.parametrize(
    ("settings", "reason"), [({"idle_timeout_s": 0.1}, "idle"), ({"cache_bytes": 1}, "memory")], ids=["idle", "memory"]
)
async def test_a_session_leaves_memory_and_is_restored_from_its_journal(rig, settings, reason):
    service = await rig.start(session=settings)
    await rig.answer("ann", "one")

    await rig.event("session_end", reason=reason)
    assert "agent_sessions_active 0.0" in (await rig.get(service, "/metrics"))[1]

    assert await rig.answer("ann", "two") == "heard one|two"
    assert [event["restored"] for event in rig.events if event["type"] == "session_start"] == [False, True]
    assert "session_recovery_time_seconds_count 1.0" in (await rig.get(service, "/metrics"))[1]


async def test_tools_of_a_server_that_starts_late_appear_with_an_event(rig):
    subject = f"mcp.{rig.prefix}"
    service = await rig.start(mcp=[{"name": "late", "subject": subject}])
    assert "no tool named" in await rig.answer("ann", "call look x")

    async with ToolServer(rig.nats_url, subject, [look]):
        await until(lambda: len(service.catalogue.tools) == 2)
        assert await rig.answer("ann", "call look y") == "tool said look(y)"

    assert "look" in (await rig.event("tools_update"))["tools"]


async def test_metrics_count_tool_errors_without_made_up_names_or_senders(rig):
    service = await rig.start([look])
    await rig.answer("secretsender", "call invented x")

    status, page = await rig.get(service, "/metrics")

    assert status == 200
    assert 'tool_execution_errors_total{tool="(unknown)"} 1.0' in page
    assert "agent_sessions_active 1.0" in page
    assert 'natter_model_calls_total{model="scripted",outcome="ok"} 2.0' in page
    assert "secretsender" not in page and "invented" not in page
    assert [(await rig.get(service, path))[0] for path in ("/healthz", "/readyz")] == [200, 200]


async def test_ask_answers_many_at_once(rig):
    release = asyncio.Event()

    async def together(request):
        if len(rig.model.requests) == 5:
            release.set()
        await release.wait()
        return echo(request)

    rig.model.script = together
    await rig.start()

    replies = await asyncio.gather(*(rig.api("ask", f"s.{n}", content=str(n)) for n in range(5)))

    assert [text_of(reply) for reply in replies] == [f"heard {n}" for n in range(5)]
    assert (await rig.api("ask", "ann", content=""))["error"]["code"] == "invalid_message"


async def test_history_pages_and_hides_reasoning_and_stats_add_up(rig):
    rig.model.script = [
        call("look", {"value": "x"}, reasoning="private", input_tokens=100, output_tokens=10),
        say("done", input_tokens=200, output_tokens=20),
    ]
    await rig.start([look])
    await rig.answer("ann", "go")

    first = await rig.api("history", "ann", limit=3)
    rest = await rig.api("history", "ann", after=first["entries"][-1]["id"])
    stats = await rig.api("stats", "ann")

    assert [e["message"]["role"] for e in first["entries"] + rest["entries"]] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert (first["has_more"], rest["has_more"], "private" in str(first)) == (True, False, False)
    assert (stats["messages"], stats["uncached_tokens"], stats["total_tokens"]) == (4, 300, 330)
    assert (await rig.api("history", "ann", after="nope"))["error"]["code"] == "not_found"
    assert (await rig.api("history", "ann", limit=0))["error"]["code"] == "invalid_message"
    assert (await rig.api("history", "nobody"))["entries"] == []


async def test_the_endpoints_are_a_micro_service(rig):
    await rig.start()
    infos = await rig.collect("_INBOX.info")

    rig.connection.publish("$SRV.INFO.natter", reply="_INBOX.info")

    info = await until(lambda: next((one for one in infos if one["metadata"]["prefix"] == rig.prefix), None))
    assert sorted(endpoint["name"] for endpoint in info["endpoints"]) == [
        "ask",
        "history",
        "memory",
        "schedules",
        "state",
        "stats",
        "threads",
    ]


async def test_the_api_answers_only_on_allowed_subjects(rig):
    await rig.start()
    elsewhere = await rig.collect(f"elsewhere.{rig.prefix}")

    for verb in ("history", "ask"):
        body = json.dumps({"id": verb, "content": "hi"}).encode()
        rig.connection.publish(rig.names.api(verb, "ann"), body, reply=f"elsewhere.{rig.prefix}")

    assert "reply_to" in (await rig.reply("ask"))["error"]["message"]
    await rig.api("history", "ann")
    assert not elsewhere


async def test_a_replica_with_another_number_of_partitions_refuses_to_start(rig):
    await rig.start()

    with pytest.raises(ConfigError, match=r"nats\.partitions.*16"):
        await rig.start(nats={"partitions": 8})


async def test_a_server_without_jetstream_is_named_as_the_cause(prefix):
    with NatsServer(jetstream=False) as server:
        async with Rig(server.url, prefix) as rig:
            with pytest.raises(ConfigError, match="JetStream is off"):
                await rig.start()


async def test_a_server_that_is_too_old_is_named_as_the_cause(rig):
    async def greet(reader, writer):
        writer.write(b'INFO {"server_id": "old", "version": "2.9.25", "max_payload": 1048576, "headers": true}\r\n')
        async for line in reader:
            writer.write(b"PONG\r\n" * line.startswith(b"PING"))
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as old:
        with pytest.raises(ConfigError, match=r"2\.9; natter needs 2\.10"):
            await rig.start(nats={"url": f"nats://127.0.0.1:{old.sockets[0].getsockname()[1]}"})


async def test_neither_a_turn_nor_an_evicted_history_waits_for_the_collector(rig):
    await rig.serve_tools(look)
    await rig.start(session={"cache_bytes": 1})
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        await rig.ask("ann", "call look x")
        await rig.event("session_end")
        gc.collect()
        garbage = {type(one).__name__ for one in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()

    assert not garbage & {"ModelRequest", "AgentRun", "Conversation", "Session", "Thread", "Indexer", "Actor"}
