"""The Responses API: what is read, what is sent back, and how a model gets there from chat completions."""

import json

import msgspec
import pytest
import structlog

from natter.agent.errors import ConfigError, ContextOverflow, ModelRejected, ModelUnavailable
from natter.agent.messages import AssistantMessage, Image, Reasoning, Text, ToolMessage, Usage, UserMessage, text_of
from natter.llm.models import ChatModel
from natter.llm.responses.reader import ResponseReader
from natter.llm.responses.request import for_responses, prefers_responses
from natter.llm.retry import FailedAttempt
from natter.llm.settings import ModelSettings
from natter.testing import call
from tests.llm import wire
from tests.llm.wire import ask, calls_of, error, response, response_events, responses_sse, results, said, sse, user

SUMMARY = [{"type": "summary_text", "text": "Stock first."}, {"type": "summary_text", "text": "Then prices."}]
THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": SUMMARY, "encrypted_content": "sealed"}
TOOLS = (wire.tool("look"),)
HINT = "Function tools with reasoning_effort are not supported for m in /v1/chat/completions. Use /v1/responses."


def called(n, arguments='{"wine":"Soave"}'):
    return {"type": "function_call", "id": f"fc_{n}", "call_id": f"call_{n}", "name": "look", "arguments": arguments}


TURN = [THOUGHT, said("Let me look.", phase="commentary"), called(1), called(2, '{"wine":"Rioja"}')]


def read(body, **options):
    return wire.read(*wire.split(body, 50), reader=ResponseReader, **options)


def stored(message):
    return msgspec.json.decode(msgspec.json.encode(message), type=AssistantMessage)


def paths(server):
    return [seen.url.rpartition("/")[2] for seen in server.seen]


@pytest.fixture
def openai(server, connect):
    return lambda model="gpt-6", **settings: connect(server, model, api="responses", provider="openai", **settings)


def without_keys(events, *keys):
    return [{key: value for key, value in event.items() if key not in keys} for event in events]


SHAPES = {
    "streamed": responses_sse(*TURN),
    "whole": json.dumps(response(*TURN)).encode(),
    "only the last event": sse(response_events(*TURN)[-1]),
    "no deltas": sse(*[event for event in response_events(*TURN) if "delta" not in event]),
    "no finished items": sse(*[event for event in response_events(*TURN) if not event["type"].endswith("done")]),
    "an empty last event": sse(*response_events(*TURN)[:-1], {"type": "response.completed", "response": response()}),
    "no indexes": sse(*without_keys(response_events(*TURN), "output_index")),
    "no indexes or IDs": sse(*without_keys(response_events(*TURN), "output_index", "item_id")),
    "changing IDs": sse(*[event | {"item_id": str(n)} for n, event in enumerate(response_events(*TURN))]),
    "a provider's own tool": responses_sse({"type": "web_search_call", "id": "ws_1"}, *TURN),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_an_answer_reads_the_same_in_every_shape(shape):
    shown = {"text": "", "reasoning": "", "tool_call": ""}
    message = read(SHAPES[shape], request=ask(on_delta=lambda kind, delta: shown.update({kind: shown[kind] + delta})))
    thought, text, *_ = message.content
    assert (shown["reasoning"], shown["text"]) == (thought.text, text.text)
    assert (thought.text, text.text) == ("Stock first.\n\nThen prices.", "Let me look.")
    assert (thought.replay["encrypted_content"], message.stop_reason) == ("sealed", "tool_use")
    assert calls_of(message) == [("look", {"wine": "Soave"}), ("look", {"wine": "Rioja"})]


def test_the_deltas_of_parallel_calls_may_interleave():
    _, *events, _ = response_events(called(1), called(2, '{"wine":"Rioja"}'))
    first, second = events[: len(events) // 2 - 1], events[len(events) // 2 : -1]
    mixed = [event for pair in zip(first, second, strict=True) for event in pair]
    message = read(sse(*mixed, {"type": "response.completed", "response": response()}))
    assert calls_of(message) == [("look", {"wine": "Soave"}), ("look", {"wine": "Rioja"})]


def test_usage_counts_the_cache():
    details = {"cached_tokens": 600, "cache_write_tokens": 300}
    usage = {"input_tokens": 1000, "input_tokens_details": details, "output_tokens": 50, "total_tokens": 1050}
    assert read(responses_sse(said("ok"), usage=usage)).usage == Usage(1000, 50, 600, 300)


def test_think_tags_are_reasoning():
    assert read(responses_sse(said("<think>Hm.</think>Soave."))).content == [Reasoning("Hm."), Text("Soave.")]


@pytest.mark.parametrize(
    ("reason", "stop_reason"),
    [("max_output_tokens", "max_tokens"), ("max_messages", "max_tokens"), ("content_filter", "content_filter")],
)
def test_an_incomplete_answer_says_why(reason, stop_reason):
    message = read(responses_sse(said("Try"), status="incomplete", incomplete_details={"reason": reason}))
    assert (message.content, message.stop_reason) == ([Text("Try")], stop_reason)


@pytest.mark.parametrize(("written", "stop_reason"), [(19, "end_turn"), (20, "max_tokens")])
async def test_an_answer_at_the_limit_is_cut_off_whatever_its_status(server, connect, written, stop_reason):
    server.answers = [responses_sse(said("Try"), usage={"output_tokens": written})]
    assert (await connect(server, api="responses").complete(ask(max_tokens=20))).stop_reason == stop_reason


def test_only_the_call_that_was_cut_off_is_not_run():
    whole, cut_off = read(responses_sse(called(1), called(2, '{"wi'), status="incomplete")).calls
    assert whole.problem is None and "output limit" in cut_off.problem


def test_a_refusal_keeps_its_words_and_loses_its_calls():
    items = [called(1), said("", content=[{"type": "refusal", "refusal": "I cannot."}])]
    for body in (responses_sse(*items), json.dumps(response(*items)).encode()):
        message = read(body)
        assert (message.content, message.stop_reason) == ([Text("I cannot.")], "content_filter")


def test_a_stop_by_policy_is_a_refusal():
    message = read(responses_sse(called(1), status="failed", error={"code": "bio_policy", "message": "Blocked."}))
    assert (message.calls, message.stop_reason, message.error_message) == ([], "content_filter", "Blocked.")


@pytest.mark.parametrize("done", [False, True])
def test_a_stream_without_its_last_event_is_no_answer(done):
    with pytest.raises(FailedAttempt, match="broke off"):
        read(sse(*response_events(*TURN)[:-1], done=done))


@pytest.mark.parametrize("body", [b'{"choices": []}', b"[1]", b'{"output": [], "status": "queued"}'])
def test_other_json_is_no_answer(body):
    with pytest.raises(FailedAttempt):
        read(body)


@pytest.mark.parametrize(
    ("code", "raised", "requests", "blames_content"),
    [
        ("server_error", ModelUnavailable, 2, None),
        ("rate_limit_exceeded", ModelUnavailable, 2, None),
        ("context_length_exceeded", ContextOverflow, 1, None),
        ("insufficient_quota", ModelRejected, 1, False),
        ("failed_to_download_image", ModelRejected, 1, True),
    ],
)
async def test_an_error_in_the_stream_is_sorted_by_its_code(server, openai, code, raised, requests, blames_content):
    fields, model = {"code": code, "message": "The cause."}, openai(attempts=2)
    events = [{"type": "error", **fields}, {"type": "error", "error": fields}]
    for event in [*events, {"type": "response.failed", "response": response(status="failed", error=fields)}]:
        server.answers, server.seen = [sse(event)] * 2, []
        with pytest.raises(raised, match="The cause") as caught:
            await model.complete(ask())
        assert (len(server.seen), getattr(caught.value, "blames_content", None)) == (requests, blames_content)


async def test_a_turn_goes_back_as_it_came_to_its_author_only(server, openai):
    server.answers, model = [responses_sse(*TURN)], openai()
    answer = stored(await model.complete(ask()))
    follow_up = ask(user(), answer, *results(answer), system_prompt="Be brief.", tools=TOOLS)

    await model.complete(follow_up)
    _, thought, text, *rest = server.body["input"]
    assert (thought, text["id"], text["phase"], rest[:2]) == (THOUGHT, "msg_1", "commentary", TURN[2:])
    assert text["content"] == [{"type": "output_text", "text": "Let me look.", "annotations": []}]
    assert rest[2:] == [{"type": "function_call_output", "call_id": f"call_{n}", "output": "done"} for n in (1, 2)]
    assert (server.body["store"], server.body["instructions"]) == (False, "Be brief.")
    assert (server.body["tools"][0]["name"], server.body["tools"][0]["strict"]) == ("look", False)
    assert server.body["prompt_cache_key"] == server.seen[0].body["prompt_cache_key"]

    await openai("gpt-7").complete(follow_up)
    assert not any("id" in item or item["type"] == "reasoning" for item in server.body["input"])
    assert server.body["input"][1]["phase"] == "commentary"


async def test_each_text_keeps_its_phase(server, openai):
    server.answers = [responses_sse(said("Looking.", phase="commentary"), said("Soave.", "m2", phase="final_answer"))]
    answer = stored(await openai().complete(ask()))
    await openai().complete(ask(user(), answer, user()))
    sent = [(item["content"], item["phase"]) for item in server.body["input"][1:3]]
    assert sent == [("Looking.", "commentary"), ("Soave.", "final_answer")]
    assert text_of(answer.content) == "Looking.\n\nSoave."


@pytest.mark.parametrize(
    ("items", "sent"),
    [
        ([THOUGHT], [("message", None)]),
        ([THOUGHT | {"encrypted_content": None}, called(1)], [("function_call", None)]),
        (
            [THOUGHT, called(1, '{"a":1}{"a":2}')],
            [("reasoning", "rs_1"), ("function_call", "fc_1"), ("function_call", None)],
        ),
    ],
    ids=["reasoning that led to nothing", "reasoning that only the server has", "an ID twice"],
)
async def test_what_the_api_refuses_is_not_sent_back(server, openai, items, sent):
    server.answers = [responses_sse(*items)]
    answer = await openai().complete(ask())
    await openai().complete(ask(user(), answer, *results(answer), user()))
    assert [(item["type"], item.get("id")) for item in server.body["input"][1 : -1 - len(answer.calls)]] == sent


async def test_an_open_models_reasoning_goes_back_with_its_call(server, connect):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    server.answers = [responses_sse(thought | {"encrypted_content": ""}, called(1))]
    model = connect(server, api="responses")
    answer = await model.complete(ask())
    await model.complete(ask(user(), answer, *results(answer)))
    assert server.body["input"][1] == thought


async def test_images_go_in_messages_and_in_results(server, openai):
    server.answers, image = [responses_sse(called(1))], Image("data:image/png;base64,AAAA")
    answer = await openai().complete(ask())
    result = ToolMessage(answer.calls[0].id, "look", [image], is_error=True)
    await openai().complete(ask(UserMessage([Text(" "), image]), answer, result))
    part = {"type": "input_image", "image_url": image.url, "detail": "auto"}
    assert server.body["input"][0]["content"] == [part]
    assert server.body["input"][2]["output"] == [{"type": "input_text", "text": "Error:"}, part]


@pytest.mark.parametrize(
    ("model", "level", "reasoning", "limit"),
    [
        ("gpt-6", None, {"summary": "auto"}, 10 + 8192),
        ("gpt-6", "off", {"effort": "none"}, 16),
        ("gpt-6", "minimal", {"effort": "low", "summary": "auto"}, 10 + 4096),
        ("gpt-6", "max", {"effort": "max", "summary": "auto"}, 10 + 49_152),
        ("gpt-5.4", "max", {"effort": "xhigh", "summary": "auto"}, 10 + 32_768),
        ("gpt-4.1", None, None, 16),
    ],
)
async def test_reasoning_is_asked_for_and_has_room(server, openai, model, level, reasoning, limit):
    await openai(model).complete(ask(thinking_level=level, max_tokens=10))
    assert (server.body.get("reasoning"), server.body["max_output_tokens"]) == (reasoning, limit)


@pytest.mark.parametrize(
    ("complaint", "left"),
    [
        ("Your organization must be verified to generate reasoning summaries.", "effort include temperature"),
        ("Unsupported value: 'low' is not supported with the 'm' model.", "summary include temperature"),
        ("Unsupported parameter: 'reasoning.effort' is not supported with this model.", "summary include temperature"),
        ("Encrypted content is not supported with this model.", "effort summary temperature"),
        ("Unsupported parameter: 'temperature' is not supported with this model.", "effort summary include"),
    ],
)
async def test_only_the_refused_option_is_left_out(server, openai, complaint, left):
    server.answers, model = [error(400, complaint)], openai(thinking_level="low", temperature=0)
    await model.complete(ask())
    await model.complete(ask())
    sent = {*server.body["reasoning"], *server.body.keys() & {"include", "temperature"}}
    assert (len(server.seen), sent) == (3, set(left.split()))


async def test_a_refused_tool_leaves_the_others_working(server, openai):
    server.answers, model = [error(400, "Invalid schema for function 'plot': no.")], openai()
    for _ in range(2):
        await model.complete(ask(tools=(wire.tool("plot"), *TOOLS)))
    assert (len(server.seen), [tool["name"] for tool in server.body["tools"]]) == (3, ["look"])


async def test_caching_can_be_turned_off(server, openai):
    await openai(prompt_caching=False).complete(ask())
    assert server.body["prompt_cache_options"] == {"mode": "explicit"} and "prompt_cache_key" not in server.body


def test_the_history_cannot_be_left_to_the_server():
    with pytest.raises(ConfigError, match="previous_response_id"):
        ChatModel("m", api="responses", body={"previous_response_id": "resp_1"})


async def test_a_session_moves_between_all_three_apis(server, strict, connect, openai):
    thinking = [{"type": "thinking", "thinking": "Hm."}, {"type": "signature_delta", "signature": "signed"}]
    use = [{"type": "tool_use", "id": "toolu_1", "name": "look", "input": {}}]
    server.answers = [responses_sse(*TURN), wire.anthropic_sse(thinking, use, stop_reason="tool_use")]
    strict.script = [call("look", reasoning="Plain."), "ok"]
    models = [openai(), connect(server, api="anthropic"), connect(strict)]
    history, memo = [user()], {}
    for model in models * 2:
        answer = stored(await model.complete(ask(*history, tools=TOOLS, memo=memo)))
        history += [answer, *(results(answer) or [user()])]

    responses, anthropic = server.seen[-2:]
    sent = [responses.raw.decode(), anthropic.raw.decode(), json.dumps(strict.requests[-1])]
    secrets = ("sealed", "signed", "Plain.")
    assert [[word for word in secrets if word in body] for body in sent] == [[word] for word in secrets]
    items = responses.body["input"]
    blocks = [block for message in anthropic.body["messages"] for block in message["content"]]
    made = [item["call_id"] for item in items if item["type"] == "function_call"]
    used = [block["id"] for block in blocks if block["type"] == "tool_use"]
    assert made == [item["call_id"] for item in items if "output" in item]
    assert used == [block["tool_use_id"] for block in blocks if "tool_use_id" in block]
    assert (len(set(made)), len(set(used)), strict.refusals) == (4, 4, [])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model": "gpt-6.1-terra"}, True),
        ({"model": "gpt-5.4-mini", "base_url": "https://eu.api.openai.com/v1"}, True),
        ({"model": "gpt-4.1"}, False),
        ({"model": "gpt-6", "base_url": "http://127.0.0.1/v1", "provider": "openai"}, False),
        ({"model": "gpt-6", "body": {"seed": 1}}, False),
        ({"model": "gpt-6", "thinking_level": "off"}, False),
    ],
)
def test_current_models_at_openai_start_on_responses(settings, expected):
    assert prefers_responses(ModelSettings(**settings)) is expected


async def test_a_key_that_may_not_use_responses_stays_on_chat_completions(server, connect, monkeypatch):
    monkeypatch.setattr("natter.llm.provider.prefers_responses", lambda settings: True)
    await connect(server).complete(ask())
    server.answers, model = [error(401, "Missing scopes: api.responses.write")], connect(server)
    await model.complete(ask())
    await model.complete(ask())
    assert paths(server) == ["responses", "responses", "completions", "completions"]


@pytest.mark.parametrize(
    ("status", "hint"),
    [
        (400, HINT),
        (404, "This model is only supported in v1/responses and not in v1/chat/completions."),
        (400, "The chatCompletion operation does not work with the specified model, m."),
    ],
)
async def test_a_model_moves_to_responses_when_told_to(server, connect, status, hint):
    server.answers, model = [error(status, hint)], connect(server, thinking_level="high")
    for _ in range(2):
        assert (await model.complete(ask(tools=TOOLS))).api == "responses"
    assert (paths(server), server.body["reasoning"]["effort"]) == (["completions", "responses", "responses"], "high")


async def test_without_a_responses_endpoint_tools_go_without_reasoning(server, connect):
    server.answers, model = [error(400, HINT), error(404, "no such route")], connect(server, thinking_level="high")
    with structlog.testing.capture_logs() as logs:
        for tools in (TOOLS, TOOLS, ()):
            await model.complete(ask(tools=tools))
    assert [seen.body["reasoning_effort"] for seen in server.seen[2:]] == ["none", "none", "high"]
    assert [line["event"] for line in logs] == ["llm_reasoning_turned_off"]


async def test_a_hook_that_edits_payloads_never_gets_another_format(server, connect):
    async def edit(payload):
        return payload

    server.answers = [error(400, HINT), error(400, HINT)]
    with pytest.raises(ModelRejected, match='needs api = "responses"') as caught:
        await connect(server).complete(ask(tools=TOOLS, edit_payload=edit))
    assert (paths(server), caught.value.blames_content) == (["completions"] * 2, False)


@pytest.mark.parametrize(
    ("path", "model"),
    [("/openai/deployments/shop?api-version=2024-10-21", "shop"), ("/openai/v1/chat/completions", "m"), ("", "m")],
)
def test_azure_has_responses_under_one_path(path, model):
    moved = for_responses(ModelSettings(model="m", base_url=f"https://a.openai.azure.com{path}"))
    assert (moved.base_url, moved.model, moved.query) == ("https://a.openai.azure.com/openai/v1", model, {})


def test_an_incomplete_message_in_a_completed_response_is_cut_off():
    item = said("Try", status="incomplete")
    for body in (responses_sse(item), json.dumps(response(item)).encode()):
        assert read(body).stop_reason == "max_tokens"


@pytest.mark.parametrize("after", [[], [said("", "m2", phase="final_answer", content=[])]])
def test_commentary_alone_is_no_answer(after):
    with pytest.raises(FailedAttempt, match="neither a call nor an answer"):
        read(responses_sse(said("Let me look.", phase="commentary"), *after))
