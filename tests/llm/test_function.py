import pytest

from natter.agent.errors import ContextOverflow, ModelUnavailable
from natter.agent.messages import Text, ToolCall
from natter.llm.function import FunctionModel
from tests.llm.wire import ask, assistant, calls_of


def returning(answer):
    async def my_model(request):
        if isinstance(answer, BaseException):
            raise answer
        return answer

    return FunctionModel(my_model)


@pytest.mark.parametrize(
    "answer",
    [
        "hi\ud800",
        assistant(Text("hi\ud800")),
        {"content": "hi\ud800"},
        [{"type": "text", "text": "hi\ud800"}],
        {"choices": [{"message": {"content": "hi\ud800"}}], "usage": object()},
    ],
)
async def test_a_function_may_answer_in_any_shape(answer):
    deltas = []
    message = await returning(answer).complete(ask(on_delta=lambda *delta: deltas.append(delta)))
    assert (message.content, deltas) == ([Text("hi\ufffd")], [("text", "hi\ufffd")])


async def test_calls_get_ids_of_their_own_every_time():
    model = returning(assistant(ToolCall("1", "add", {"x": (1, 2)})))
    [first], [second] = (await model.complete(ask())).calls, (await model.complete(ask())).calls
    assert first.id != second.id
    assert (first.provider_id, first.arguments) == ("1", {"x": [1, 2]})


async def test_a_call_may_lack_its_id_arguments_or_name():
    blocks = [{"type": "tool_call", "name": "now"}, {"type": "tool_call", "name": "now", "arguments": None}]
    message = await returning({"content": [*blocks, {"type": "tool_call"}]}).complete(ask())
    assert calls_of(message) == [("now", {}), ("now", {}), ("", {})]
    assert [bool(call.problem) for call in message.calls] == [False, False, True]
    assert message.model == "my_model"


async def test_what_a_function_streams_is_not_sent_twice():
    async def streams(request):
        request.on_delta("text", "hi")
        return "hi"

    deltas = []
    await FunctionModel(streams).complete(ask(on_delta=lambda _, delta: deltas.append(delta)))
    assert deltas == ["hi"]


@pytest.mark.parametrize(
    ("answer", "kind", "cause"),
    [
        (KeyError("x"), ModelUnavailable, "KeyError: 'x'"),
        (SystemExit(3), ModelUnavailable, "exit"),
        (None, ModelUnavailable, "returned NoneType"),
        ({"error": "no luck"}, ModelUnavailable, "no luck"),
        (ContextOverflow("full"), ContextOverflow, "full"),
    ],
)
async def test_a_failing_function_gives_an_error_that_names_the_cause(answer, kind, cause):
    with pytest.raises(kind, match=cause):
        await returning(answer).complete(ask())
