import base64
import json
from types import SimpleNamespace

import pytest

from natter.agent.errors import ContextOverflow, ModelRejected, ModelUnavailable
from natter.agent.messages import Text, Usage
from natter.llm.models import build_models
from natter.llm.settings import ModelSettings
from tests.llm.wire import ask, calls_of, user


def envelope(data, payload_type="dictionary", **fields):
    payload = {"payload_type": payload_type, "data": base64.b64encode(data.encode()).decode(), **fields}
    return json.dumps({"payloads": [payload]}).encode()


def model_on(connection, subject, **settings):
    settings = ModelSettings(api="nats", subject=subject, model="m", retry_wait_s=0.001, **settings)
    return build_models(settings, {}, connection)["default"]


@pytest.fixture
async def gateway(connection, prefix):
    """Answers with each of `replies`: bytes, the headers of a service error, or None for silence."""
    gateway = SimpleNamespace(replies=[], seen=[], model=model_on(connection, prefix))

    async def answer(message):
        gateway.seen.append(message)
        if isinstance(reply := gateway.replies.pop(0), dict):
            connection.publish(message.reply, headers=reply)
        elif reply is not None:
            connection.publish(message.reply, reply)

    await connection.subscribe(prefix, answer)
    return gateway


async def test_a_request_goes_in_an_envelope_and_its_completion_comes_back(gateway):
    message = {"tool_calls": [{"function": {"name": "add", "arguments": {"x": 1}}}]}
    gateway.replies = [envelope(json.dumps({"choices": [{"message": message}], "usage": {"inputTokens": 3}}))]
    answer = await gateway.model.complete(ask(headers={"traceparent": "00-1"}))
    assert (calls_of(answer), answer.usage) == ([("add", {"x": 1})], Usage(3))
    sent = json.loads(gateway.seen[0].data)
    [payload] = sent["payloads"]
    assert (sent["msg_purpose"], payload["dataname"], payload["payload_type"]) == ("text2text", "msg", "dictionary")
    request = {"model": "m", "stream": False, "messages": [{"role": "user", "content": "hi"}]}
    assert json.loads(base64.b64decode(payload["data"])) == request
    assert gateway.seen[0].headers == {"traceparent": "00-1"}


async def test_unusable_replies_are_retried(gateway):
    gateway.replies = [b"junk", envelope("{}", transport="link"), envelope('{"error": "busy"}'), envelope("hi", "text")]
    assert (await gateway.model.complete(ask())).content == [Text("hi")]


async def test_a_service_error_counts_as_its_status(gateway):
    gateway.replies = [{"Nats-Service-Error-Code": "403", "Nats-Service-Error": "not for you"}]
    with pytest.raises(ModelRejected, match="403: not for you"):
        await gateway.model.complete(ask())


async def test_a_gateway_that_is_absent_or_silent_is_unavailable(gateway, connection, prefix):
    with pytest.raises(ModelUnavailable, match="nothing answers"):
        await model_on(connection, f"{prefix}.absent").complete(ask())
    gateway.replies = [None]
    with pytest.raises(ModelUnavailable, match="no answer in time"):
        await model_on(connection, prefix, attempts=1, first_token_timeout_s=0.05).complete(ask())


async def test_a_request_too_large_for_nats_blames_the_history_or_the_newest_message(gateway, connection):
    huge = user("x" * connection.max_payload)
    with pytest.raises(ContextOverflow):
        await gateway.model.complete(ask(huge, user()))
    with pytest.raises(ModelRejected) as refusal:
        await gateway.model.complete(ask(user(), huge))
    assert refusal.value.blames_content
