"""Providers' faults as a sender meets them, through the whole service."""

import itertools
import json

from natter import tool
from natter.protocol import msghandler
from natter.testing import call, fail
from tests.llm.wire import anthropic_sse
from tests.rig import echo


@tool
def look(value: str) -> str:
    """Looks."""
    return f"saw {value}"


async def test_a_session_loads_again_after_an_integer_too_long_to_store(rig):
    rig.model.script = [call("look", f'{{"value": -{"9" * 4300}}}'), "sorry", "ok"]
    service = await rig.start([look])
    assert await rig.answer("ann", "go") == "sorry"
    await rig.stop(service)
    await rig.start([look])
    assert await rig.answer("ann", "again") == "ok"


async def test_mistral_takes_the_next_message_after_a_run_that_ended_on_a_tool_result(rig):
    def mistral(request):
        roles = [message["role"] for message in request["messages"]]
        if ("tool", "user") in itertools.pairwise(roles):
            return fail(400, "Unexpected role 'user' after role 'tool'")
        return fail(503) if roles[-1] == "tool" else echo(request)

    rig.model.script = mistral
    await rig.start([look], llm={"provider": "mistral", "attempts": 1})
    assert (await rig.ask("ann", "call look up"))["error"]["code"] == "llm_unavailable"
    assert await rig.answer("ann", "well?") == "heard call look up|well?"


async def test_a_history_moves_between_providers_and_keeps_its_bytes_through_a_restart(rig, server):
    async def gateway(message):
        asked = json.loads(msghandler.decode(message.data).first().read())
        payload = msghandler.Payload.of("msg", "dictionary", json.dumps({"content": echo(asked)}).encode())
        rig.connection.publish(message.reply, msghandler.encode([payload], send_to="", purpose="text2text"))

    await rig.connection.subscribe(f"llm.{rig.prefix}", gateway)
    thinking = [{"type": "thinking", "thinking": "hm", "signature": "signed"}]
    server.answers = [anthropic_sse(thinking, [{"type": "tool_use", "name": "look", "input": {"value": "up"}}])]
    rig.model.script = lambda request: fail(503)
    models = {
        "claude": {"api": "anthropic", "base_url": server.url, "model": "claude", "prompt_caching": False},
        "gateway": {"api": "nats", "subject": f"llm.{rig.prefix}", "model": "local"},
    }
    sections = {"llm": {"attempts": 1, "fallback": ["claude"]}, "models": models}
    service = await rig.start([look], **sections)
    assert await rig.answer("ann", "one") == "ok"
    await rig.stop(service)
    await rig.start([look], **sections)
    assert await rig.answer("ann", "two") == "ok"

    _, before, after = (seen.raw for seen in server.seen)
    assert after.startswith(before.removesuffix(b"]}"))
    assert (b"signed" in after, "signed" in json.dumps(rig.model.requests), rig.model.refusals) == (True, False, [])
    await rig.ask("ann", type="configure", model="gateway")
    assert await rig.answer("ann", "three") == "heard one|two|three"
