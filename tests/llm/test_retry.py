import asyncio
import email.utils
import time
import traceback

import pytest
from aiohttp import web

from natter.agent.errors import AgentError, ContextOverflow, ModelRejected, ModelUnavailable
from natter.agent.messages import Image, Text, UserMessage
from tests.llm.wire import OK, ask, assistant, chunk, error, fragment, sse, user

WORD = sse(chunk(content="a"), done=False)


def streaming(first=b"", *, then=b"", every=0.02, hang_up=False):
    """A response that begins with `first` and never ends properly."""

    async def handler(http):
        response = web.StreamResponse()
        await response.prepare(http)
        await response.write(first)
        while not hang_up:
            await asyncio.sleep(every)
            await response.write(then)
        http.transport.close()
        return response

    return handler


async def test_passing_failures_are_retried_and_partial_calls_dropped(server, connect):
    partial = sse(fragment("add", "{}"), done=False)
    server.answers = [*(error(s, "later") for s in (408, 429, 529)), b"", streaming(partial, hang_up=True)]
    retries = []
    answer = await connect(server, attempts=6).complete(ask(on_retry=lambda *retry: retries.append(retry)))
    assert answer.content == [Text("ok")]
    assert [number for number, _, _ in retries] == [1, 2, 3, 4, 5]
    assert retries[1][2] == "the model answered 429: later"


async def test_the_model_is_unavailable_after_four_attempts_and_the_next_call_works(server, connect):
    server.answers = [web.Response(status=502, text="<h1>Bad\nGateway</h1>") for _ in range(4)]
    model = connect(server)
    with pytest.raises(ModelUnavailable, match=r"502: Bad Gateway$"):
        await model.complete(ask())
    assert len(server.seen) == 4
    assert (await model.complete(ask())).content == [Text("ok")]


async def test_a_server_that_is_down_is_unavailable(server, connect):
    await server.__aexit__()
    with pytest.raises(ModelUnavailable, match=rf"cannot connect to {server.url.removeprefix('http://')}: \[Errno"):
        await connect(server).complete(ask())


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"Retry-After": "0.02"}, 0.02),
        ({"Retry-After-Ms": "30"}, 0.03),
        ({"Retry-After": email.utils.formatdate(0)}, 0),
    ],
)
async def test_retry_after_is_obeyed(server, connect, headers, wait):
    server.answers, waits = [error(429, "later", **headers)], []
    await connect(server, retry_wait_s=50).complete(ask(on_retry=lambda _, wait, __: waits.append(wait)))
    assert waits == [pytest.approx(wait)]


@pytest.mark.parametrize(
    "when", ["172800", email.utils.formatdate(time.time() + 86400, usegmt=True)], ids=["s", "date"]
)
async def test_a_retry_after_past_the_cap_fails_at_once(server, connect, when):
    server.answers = [error(429, "later", **{"Retry-After": when})]
    with pytest.raises(ModelUnavailable, match="asks for a wait"):
        await connect(server).complete(ask())


@pytest.mark.parametrize(
    ("status", "message", "blames_content"),
    [
        *[(status, "no", True) for status in (400, 413, 415, 422)],
        *[(status, "no", False) for status in (307, 401, 402, 403, 404)],
        (400, "API key not valid", False),
        (400, "Your credit balance is too low", False),
        (400, "The model `llama3-8b-8192` has been decommissioned and is no longer supported.", False),
        (400, "Model Not Exist", False),
        (400, "User location is not supported for the API use.", False),
        (400, "You have reached your specified workspace API usage limits.", False),
        (400, "Your organization must be verified to stream this model.", False),
        (400, "This is not a chat model and thus not supported in the v1/chat/completions endpoint.", False),
        (400, "No models loaded. Please load a model.", False),
        (402, "Prompt is too long for your remaining credits", False),
        (413, "Request too large for model `m` on tokens per minute (TPM): Limit 6000, Requested 12328", False),
        (403, "m requires moderation. Your input was flagged for violence.", True),
        (500, "image input is not supported", True),
        (404, "No endpoints found that support image input", True),
    ],
)
async def test_a_refusal_is_final_and_says_whether_the_content_is_to_blame(
    server, connect, status, message, blames_content
):
    server.answers = [error(status, message)]
    with pytest.raises(ModelRejected, match=str(status)) as refusal:
        await connect(server).complete(ask())
    assert refusal.value.blames_content is blames_content


async def test_a_refusal_inside_a_stream_stands_if_every_attempt_gets_it(server, connect):
    server.answers = [sse({"error": {"code": 400, "message": "corrupt picture"}})] * 4
    with pytest.raises(ModelRejected, match="corrupt picture") as refusal:
        await connect(server).complete(ask())
    assert (refusal.value.blames_content, len(server.seen)) == (True, 4)


@pytest.mark.parametrize(
    "message",
    [
        "context_length_exceeded",
        "This model's maximum context length is 8192 tokens",
        "prompt is too long: 210000 tokens > 200000 maximum",
        "The input token count (1200000) exceeds the maximum",
        "the request exceeds the available context size",
        "The number of tokens to keep is greater than the context length",
        "Your input exceeds the context window of this model",
        "This model's maximum prompt length is 131072",
        "prompt token count of 3120 exceeds the limit of 3000",
        "invalid params, context window exceeds limit (2013)",
        "Range of input length should be [1, 3000]",
        "Input tokens exceed the configured limit of 272000 tokens",
        "Prompt exceeds max length",
        "input length and `max_tokens` exceed context limit",
    ],
)
async def test_overflow_is_recognised_in_a_status_or_a_stream(server, connect, message):
    server.answers = [error(400, message), error(500, message), sse({"error": {"message": message}})]
    model = connect(server)
    for _ in range(3):
        with pytest.raises(ContextOverflow):
            await model.complete(ask())


@pytest.mark.parametrize(
    "code", ["insufficient_quota", "credit_balance_exhausted", "project_spend_limit_exceeded", "billing_not_active"]
)
async def test_an_account_out_of_credit_is_not_asked_again(server, connect, code):
    body = {"error": {"message": "No more.", "code": code}}
    server.answers = [web.json_response(body, status=429), sse(body)]
    for _ in range(2):
        with pytest.raises(ModelRejected, match="No more") as refusal:
            await connect(server).complete(ask())
        assert not refusal.value.blames_content


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (409, "Another request is running."),
        (498, "capacity_exceeded"),
        (429, "You exceeded your current quota, please check your plan and billing details. Please retry in 2s."),
        (500, "ThrottlingException: Too many tokens, please wait before trying again."),
    ],
)
async def test_what_may_pass_is_tried_again(server, connect, status, message):
    server.answers = [error(status, message)]
    assert (await connect(server).complete(ask())).content == [Text("ok")]


async def test_a_provider_may_say_that_asking_again_is_useless(server, connect):
    server.answers = [error(500, "no", **{"X-Should-Retry": "false"})]
    with pytest.raises(ModelUnavailable):
        await connect(server).complete(ask())


async def test_a_body_that_is_too_large_is_overflow_unless_the_newest_image_is_the_cause(server, connect):
    server.answers = [web.Response(status=413) for _ in range(2)]
    history = [user("wine " * 300), assistant(Text("Noted."))]
    with pytest.raises(ContextOverflow):
        await connect(server).complete(ask(*history, user()))
    with pytest.raises(ModelRejected) as refusal:
        await connect(server).complete(ask(*history, UserMessage([Image("data:image/png;base64," + "A" * 8000)])))
    assert refusal.value.blames_content


async def test_a_rate_limit_on_tokens_is_no_overflow(server, connect):
    server.answers = [error(429, "input token count per minute exceeded")]
    assert (await connect(server).complete(ask())).content == [Text("ok")]


@pytest.mark.parametrize("status", [401, 500])
async def test_no_error_holds_a_secret(server, connect, monkeypatch, status):
    monkeypatch.setenv("OPENAI_API_KEY", "hush-key")
    server.answers = [error(status, "bad hush-key, hush-header, hush-query or sk-hush***wxyz") for _ in range(2)]
    model, causes = connect(server, headers={"X-Token": "hush-header"}, query={"key": "hush-query"}, attempts=2), []
    with pytest.raises(AgentError, match="bad") as failure:
        await model.complete(ask(on_retry=lambda *retry: causes.append(retry)))
    assert "hush" not in repr([failure.value.message, traceback.format_exception(failure.value), causes])


@pytest.mark.parametrize(
    ("answer", "limit", "cause"),
    [
        (lambda http: asyncio.Event().wait(), "first_token_timeout_s", "no first token"),
        (streaming(sse(chunk(role="assistant"), done=False), then=b": wait\n\n"), "first_token_timeout_s", "no first"),
        (streaming(WORD, every=100), "silence_timeout_s", "fell silent"),
        (streaming(WORD, then=b": wait\n\n"), "silence_timeout_s", "fell silent"),
        (streaming(WORD, then=sse(chunk(content=""), done=False)), "silence_timeout_s", "fell silent"),
        (streaming(then=WORD), "timeout_s", "more than timeout_s"),
    ],
)
async def test_each_time_limit_ends_its_kind_of_stall(server, connect, answer, limit, cause):
    server.answers = [answer]
    with pytest.raises(ModelUnavailable, match=cause):
        await connect(server, attempts=1, **{limit: 0.1}).complete(ask())
    assert asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize(
    ("block", "first_token_timeout_s", "cause"),
    [
        ({"type": "text", "text": "Let me"}, 60, "fell silent"),
        ({"type": "thinking", "thinking": ""}, 60, "more than timeout_s"),
        ({"type": "tool_use", "name": "add"}, 60, "more than timeout_s"),
        ({"type": "tool_use", "name": "add"}, 0.5, "fell silent"),
    ],
)
async def test_pings_count_only_while_output_is_withheld(server, connect, block, first_token_timeout_s, cause):
    begun = sse({"type": "content_block_start", "content_block": block}, done=False)
    server.answers = [streaming(begun, then=sse({"type": "ping"}, done=False))]
    limits = {"first_token_timeout_s": first_token_timeout_s, "timeout_s": 60 if cause == "fell silent" else 1}
    with pytest.raises(ModelUnavailable, match=cause):
        await connect(server, api="anthropic", attempts=1, silence_timeout_s=0.5, **limits).complete(ask())


async def test_a_healthy_stream_outlasts_the_first_token_and_silence_limits(server, connect):
    async def slow(http):
        response = web.StreamResponse()
        await response.prepare(http)
        for piece in [WORD] * 30 + [OK]:
            await response.write(piece)
            await asyncio.sleep(0.05)
        return response

    server.answers = [slow]
    answer = await connect(server, first_token_timeout_s=1, silence_timeout_s=1).complete(ask())
    assert answer.content == [Text("a" * 30 + "ok")]


@pytest.mark.parametrize(
    "answer", [streaming(OK), streaming(sse(chunk("stop", content="ok"), done=False), hang_up=True)]
)
async def test_a_whole_answer_stands_although_the_response_does_not_end_well(server, connect, answer):
    server.answers = [answer]
    assert (await connect(server, attempts=1, silence_timeout_s=1).complete(ask())).content == [Text("ok")]


async def test_an_endless_error_body_is_not_read_to_its_end(server, connect):
    async def endless(http):
        response = web.StreamResponse(status=403)
        await response.prepare(http)
        await response.write(b"no " * 100_000)
        await asyncio.Event().wait()

    server.answers = [endless]
    with pytest.raises(ModelRejected) as refusal:
        await connect(server).complete(ask())
    assert len(refusal.value.message) < 700
