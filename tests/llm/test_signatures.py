"""Signed reasoning that a provider no longer takes."""

import msgspec
import pytest
from aiohttp import web

from natter.agent.errors import ModelRejected
from natter.agent.messages import AssistantMessage
from tests.llm.wire import anthropic_sse, ask, chunk, error, responses_sse, said, sse, user


def signed(api, signature):
    if api == "anthropic":
        thinking = [{"type": "thinking", "thinking": "Hm."}, {"type": "signature_delta", "signature": signature}]
        return anthropic_sse(thinking, [{"type": "text", "text": "ok"}])
    if api == "responses":
        return responses_sse({"type": "reasoning", "id": "rs_1", "encrypted_content": signature}, said("ok"))
    return sse(chunk("stop", content="ok", extra_content={"google": {"thought_signature": signature}}))


async def turn(model, history, memo):
    answer = await model.complete(ask(*history, memo=memo))
    history += [msgspec.json.decode(msgspec.json.encode(answer), type=AssistantMessage), user()]


@pytest.mark.parametrize(
    ("api", "status", "complaint"),
    [
        ("anthropic", 400, "messages.1.content.0: Invalid `signature` in `thinking` block"),
        ("anthropic", 400, "messages.1.content.0: Invalid `data` in `redacted_thinking` block"),
        ("anthropic", 400, "messages.2.content.1.thinking.signature: Field required"),
        ("openai", 400, "Corrupted thought signature."),
        ("openai", 400, "Unable to submit request because Thought signature is not valid."),
        ("responses", 400, "The encrypted content for item rs_1 could not be verified."),
        ("responses", 400, "Item 'rs_1' of type 'reasoning' was provided without its required following item."),
        ("responses", 404, "Item with id 'rs_1' not found. Items are not persisted when `store` is set to false."),
        ("responses", None, "The encrypted content gAAA...DQ== could not be verified."),
    ],
)
async def test_stale_signatures_cost_one_request_and_later_ones_are_sent(server, connect, api, status, complaint):
    in_stream = sse({"type": "error", "code": "invalid_encrypted_content", "message": complaint})
    server.answers = [signed(api, "OLD"), error(status, complaint) if status else in_stream, signed(api, "NEW")]
    model, history, memo = connect(server, api=api, attempts=1), [user()], {}
    for _ in range(3):
        await turn(model, history, memo)
    await connect(server, api=api).complete(ask(*history[:-2]))  # another replica
    assert [b"OLD" in seen.raw for seen in server.seen] == [False, True, False, False, False]
    assert b"NEW" in server.seen[-1].raw and server.seen[-1].raw == server.seen[-2].raw


async def test_a_history_that_keeps_going_stale_is_sent_without_signatures(server, connect):
    async def refuse_any(http):
        if b"SIGNED" in server.seen[-1].raw:
            return error(400, "Invalid `signature` in `thinking` block. The `system` prompt differs.")
        return web.Response(body=signed("anthropic", "SIGNED"))

    server.answers, model, history, memo = [refuse_any] * 20, connect(server, api="anthropic"), [user()], {}
    for _ in range(8):
        await turn(model, history, memo)
    assert len(server.seen) == 8 + 3


async def test_a_history_without_signatures_is_not_sent_twice(server, connect):
    server.answers = [error(400, "Corrupted thought signature.")]
    with pytest.raises(ModelRejected):
        await connect(server).complete(ask())
    assert len(server.seen) == 1
