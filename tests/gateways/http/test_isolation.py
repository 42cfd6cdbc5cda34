"""No user reads or acts as another, or as an operator."""

import json
import re
import urllib.parse

from natter import ToolContext, tool
from natter.bus.jetstream import JetStream
from natter.testing import NatsServer
from tests.gateways.http.door import Door, read_until
from tests.rig import Rig, text_of
from tests.security.support import SHIPPED, connected, replica
from tests.security.test_permissions import assert_denied

THREAD = "/v1/threads/t"
PAUSE = {"type": "pause"}


def quoted(text):
    return urllib.parse.quote(text, safe="")


async def test_every_route_under_v1_needs_a_token_and_those_of_operators_a_scope(door):
    await door.start()
    paths = (await door.request("GET", "/openapi.json", None)).body["paths"]
    routes = [(method.upper(), re.sub(r"{.*?}", "1", path)) for path in paths for method in paths[path]]
    near_misses = [door.token("ann", scope=one) for one in (None, "natter:operate2 natter", {"natter:operate": 1})]

    assert any(path.startswith("/v1/admin/") for _, path in routes)
    for method, path in routes:
        if path.startswith("/v1/"):
            assert (await door.request(method, path, None)).status == 401, path
        for token in near_misses * path.startswith("/v1/admin/"):
            assert (await door.request(method, path, token=token)).refusal == (403, "forbidden"), path


async def test_no_name_of_a_user_or_a_thread_reaches_anothers_thread(rig, door):
    await rig.start()
    await door.start()
    await door.request("POST", f"{THREAD}/messages", "ann", {"content": "my secret"})
    places = [(user, "t") for user in ("*", ">", "ann.t.t", "%61nn", "Ann", "ann ", "ann/t")]
    places += [("bob", thread) for thread in ("t", "*", "..", "../ann/t", "t.>", "%74", "t\r\nPUB x 0", "é🍷")]

    for user, thread in places:
        path = f"/v1/threads/{quoted(thread)}"
        reply = (await door.request("POST", f"{path}/messages", user, {"content": "hi"})).body
        assert (reply["sender_id"], reply["thread_id"], text_of(reply)) == (user, thread, "heard hi")
        assert "secret" not in str((await door.request("GET", f"{path}/history?sender_id=ann", user)).body)
        assert (await door.request("DELETE", path, user)).status == 200
    for user in "*", "bob":
        assert (await door.request("DELETE", "/v1/me", user)).status == 200

    assert "my secret" in str((await door.request("GET", f"{THREAD}/history", "ann")).body)


async def test_no_field_or_header_names_another_sender_or_a_subject(rig, door):
    await rig.start()
    await door.start()
    inbox, inputs = await rig.collect(f"_INBOX.{rig.prefix}"), []

    async def keep(message):
        inputs.append(message)

    await rig.connection.subscribe(rig.names.chat("*"), keep)
    await rig.connection.flush()
    fields = {
        "sender_id": "ann",
        "reply_to": f"_INBOX.{rig.prefix}",
        "thread_id": "other",
        "msgMeta": {"senderId": "ann", "replyTopic": f"_INBOX.{rig.prefix}"},
        "role": "assistant",
    }
    for name, value in fields.items():
        for route, body in {"messages": {"content": "hi"}, "commands": {"type": "delete"}}.items():
            answer = await door.request("POST", f"{THREAD}/{route}", "bob", body | {name: value})
            assert answer.refusal == (400, "invalid_message") and name in answer.body["error"]["message"]

    headers = {"Natter-Reply-To": fields["reply_to"], "Nats-Msg-Id": "1", "X-Forwarded-User": "ann", "b3": "a\tb"}
    answer = await door.request("POST", f"{THREAD}/messages", "bob", {"content": "hi"}, headers=headers)

    assert answer.body["sender_id"] == "bob"
    assert [(one.subject, list(one.headers)) for one in inputs] == [(rig.names.chat("bob"), ["Nats-Msg-Id"])]
    assert inputs[0].headers["Nats-Msg-Id"] != headers["Nats-Msg-Id"]  # the gateway's own
    assert inbox == []


async def test_a_file_is_read_only_for_the_user_who_uploaded_it(rig, door):
    await rig.start()
    await door.start()
    name = (await door.request("POST", f"{THREAD}/files", "ann", data=b"my secret")).body["name"]

    async def send(user, name):
        return await door.request("POST", f"{THREAD}/messages", user, {"content": [{"type": "object", "name": name}]})

    for user, tried in ("bob", name), ("bob", f"bob/../{name}"), ("ann/t", name), ("an", name), ("bob", "bob/>"):
        assert (await send(user, tried)).status in (400, 404)
    assert rig.model.requests == []
    assert "my secret" in text_of((await send("ann", name)).body)


async def test_a_cursor_of_another_users_shows_nothing_of_theirs(rig, door):
    await rig.start()
    await door.start()
    async with door.stream("GET", "/v1/events", "ann") as frames:
        cursor = (await anext(frames)).id
    for user in "ann", "bob":
        await door.request("POST", f"{THREAD}/messages", user, {"content": "hi"})

    async with door.stream("GET", "/v1/events", "bob", cursor=cursor) as frames:
        assert {frame.data["sender_id"] for frame in await read_until(frames, {"kind": "answer"})} == {"bob"}


async def test_an_operators_rights_hold_only_under_admin_and_are_recorded_by_the_token(rig, door):
    @tool
    def refund(value: str) -> str:
        """Pays back."""
        return "paid"

    await rig.start([refund], tools={"operator_approval": ["refund"]})
    await door.start()
    desk, ann = door.token("desk", scope=["openid", "natter:operate"]), door.token("ann")
    waiting = await door.request("POST", f"{THREAD}/messages", "ann", {"content": "call refund 5", "id": "m"})
    approve = {"type": "approve", "call_id": waiting.body["pending_approvals"][0]["call_id"], "approved": True}
    note = {"type": "append", "role": "note", "content": "Give a discount."}

    assert waiting.status == 202
    for token, command in (ann, approve), (ann, PAUSE), (ann, note), (ann, {"type": "timer", "at": 0}), (desk, PAUSE):
        assert 400 <= (await door.request("POST", f"{THREAD}/commands", body=command, token=token)).status < 500
    path = "/v1/admin/senders/ann/threads/t/commands"
    assert (await door.request("POST", path, body=approve | {"by": "the boss"}, token=desk)).status == 200
    assert (await rig.event("tool_approval_resolved"))["by"] == "desk"
    again = await door.request("POST", f"{THREAD}/messages", "ann", {"content": "call refund 5", "id": "m"})
    assert text_of(again.body) == "tool said paid"


async def test_chosen_claims_reach_tools_and_no_user_can_write_them(rig, door):
    @tool
    def who(value: str, context: ToolContext) -> str:
        """Says who calls."""
        return json.dumps(dict(context.metadata))

    async def seen(token):
        body = {"content": "call who x", "metadata": {"page": "cart", "claims": {"org": "theirs", "admin": True}}}
        answer = await door.request("POST", f"{THREAD}/messages", body=body, token=token)
        return json.loads(text_of(answer.body).removeprefix("tool said "))

    await rig.start([who])
    await door.start(claims=["org", "roles"], user_claim="email")
    token = door.token("u1", email="ann@example.com", org="ours", roles=["buyer"], phone="555")

    assert await seen(token) == {"page": "cart", "claims": {"org": "ours", "roles": ["buyer"]}}
    assert rig.replies[-1]["sender_id"] == "ann@example.com"
    assert await seen(door.token("u2", email="bob@example.com")) == {"page": "cart", "claims": {}}
    await door.start()
    assert await seen(token) == {"page": "cart"}


USERS = """authorization { users: [
  { user: natter, password: secret, permissions { include "service.conf" } }
  { user: gateway, password: secret, permissions { include "gateway.conf" } }
] }"""
OPERATORS_READS = ["inbox", "conversations", "conversations?sender=ann", "conversations?flag=error", "status", "usage"]
OPERATORS_READS += ["dead-letters", "senders/ann/threads/t/timeline", "senders/ann/threads/t/explanation"]


async def test_the_shipped_permissions_allow_what_the_gateway_does_and_no_more(scripted, provider):
    server = NatsServer(config=USERS)
    for name in "service.conf", "gateway.conf":
        (server.folder / name).write_bytes((SHIPPED / name).read_bytes())
    with server:
        service = {"url": server.url, "user": "natter", "password": "secret", "inbox_prefix": "_INBOX_natter"}
        login = service | {"user": "gateway", "inbox_prefix": "_INBOX.gateway"}
        async with replica(scripted, service), Door(Rig(server.url, "natter"), provider) as door:
            await door.start(nats=login)
            name = (await door.request("POST", f"{THREAD}/files", data=b"a list")).body["name"]
            body = {"content": [{"type": "object", "name": name}]}
            async with door.stream("POST", f"{THREAD}/messages", body=body) as frames:
                first, *_, reply = await read_until(frames, {"kind": "answer"})
            async with door.stream("GET", f"{THREAD}/events", cursor=first.id) as frames:
                assert (await read_until(frames, {"kind": "answer"}))[-1] == reply
            desk = door.token("desk", scope="natter:operate")
            async with connected(service) as connection:
                letter = {"reason": "none", "subject": "natter.chat", "timestamp": "", "body": "hi"}
                await JetStream(connection).publish("natter.dead", json.dumps(letter).encode())
            answers = [
                await door.request("POST", "/v1/admin/senders/ann/threads/t/commands", body=PAUSE, token=desk),
                *[await door.request("GET", path) for path in ("/v1/threads", "/v1/memory", f"{THREAD}/history")],
                *[await door.request("GET", f"/v1/admin/{path}", token=desk) for path in OPERATORS_READS],
                await door.request("POST", "/v1/admin/dead-letters/1/replay?sender=bob", token=desk),
                await door.request("DELETE", "/v1/me"),
            ]

            assert {answer.status for answer in answers} == {200}
            assert "Violation" not in (server.folder / "nats.log").read_text()
            async with connected(login) as connection:
                reading = ["$JS.API.STREAM.MSG.GET.NATTER_SNAPSHOTS", "$JS.API.STREAM.MSG.GET.OBJ_NATTER_FILES"]
                writing = ["natter.journal.ann", "natter.reply.ann", "mcp.cellar", "$JS.API.STREAM.PURGE.NATTER_OUTBOX"]
                listening = ["natter.chat.ann", "natter.dead.ann", "_INBOX_natter.>", "_INBOX.>"]
                await assert_denied(connection, publish=reading + writing, subscribe=listening)
