import asyncio
import json

import pytest
from structlog.testing import capture_logs

from natter.agent.errors import ModelRejected
from natter.agent.messages import ToolCall
from natter.llm.tool_selection import left_out_of
from tests.llm.wire import anthropic_sse, ask, assistant, calls_of, error, results, tool, user

TOOLS = (tool("a"), tool("b"), tool("c"))
URI = {"properties": {"to": {"type": "string", "format": "uri"}}}


def offered(server):
    return [[each.get("function", each)["name"] for each in seen.body.get("tools", ())] for seen in server.seen]


@pytest.mark.parametrize("api", ["openai", "anthropic", "responses"])
@pytest.mark.parametrize(
    "complaint",
    [
        "Invalid schema for function 'b': 'temperature' is not allowed here.",
        "tools.1.custom.input_schema: JSON schema is invalid.",
        "Invalid 'tools[1].function.description': string too long.",
        "* GenerateContentRequest.tools[0].function_declarations[1].name: Invalid function name.",
        "Unable to submit request because `b` functionDeclaration `parameters.f` schema didn't specify the type",
    ],
)
async def test_a_tool_that_is_refused_is_left_out_and_logged_once(server, connect, api, complaint):
    model = connect(server, api=api, temperature=0.5)
    server.answers = [error(400, complaint)]
    with capture_logs() as logs:
        await model.complete(ask(tools=TOOLS))
        await model.complete(ask(tools=(tool("a"), tool("b"))))
    assert offered(server) == [["a", "b", "c"], ["a", "c"], ["a"]]
    assert [(line["event"], line["tool_name"]) for line in logs] == [("llm_tool_left_out", "b")]
    assert complaint not in str(logs) and server.body["temperature"] == 0.5

    await model.complete(ask(tools=(tool("b", URI),)))
    assert offered(server)[-1] == ["b"], "a tool that has changed is tried again"


async def test_an_error_that_only_quotes_such_words_costs_nobody_a_tool(server, connect):
    server.answers = [error(400, "bad part: \"Invalid schema for function 'b'\"") for _ in range(2)]
    model = connect(server)
    with pytest.raises(ModelRejected):
        await model.complete(ask(tools=TOOLS))
    await model.complete(ask(tools=TOOLS))
    assert offered(server)[-1] == ["a", "b", "c"]


async def test_a_models_bad_call_is_not_blamed_on_the_tool(server, connect):
    server.answers = [error(400, "tool call validation failed: parameters for tool b did not match schema")]
    with pytest.raises(ModelRejected):
        await connect(server).complete(ask(tools=TOOLS))
    assert len(server.seen) == 1


async def test_a_server_that_refuses_every_tool_is_not_asked_without_any(server, connect):
    server.answers = [error(400, "tools.0.function.parameters: unknown field") for _ in TOOLS]
    with pytest.raises(ModelRejected, match="unknown field"):
        await connect(server).complete(ask(tools=TOOLS))
    assert offered(server) == [["a", "b", "c"], ["b", "c"], ["c"]]


async def test_a_late_refusal_is_read_against_the_list_that_was_sent(server, connect):
    arrived, release = asyncio.Event(), asyncio.Event()

    async def late(_):
        arrived.set()
        await release.wait()
        return error(400, "tools.0.input_schema: invalid")

    server.answers = [late, error(400, "tools.0.input_schema: invalid")]
    model = connect(server)
    slow = asyncio.create_task(model.complete(ask(tools=TOOLS)))
    await arrived.wait()
    await model.complete(ask(tools=TOOLS))
    release.set()
    await slow
    await model.complete(ask(tools=TOOLS))
    assert offered(server)[2:] == [["b", "c"]] * 3


@pytest.mark.parametrize(
    "complaint",
    [
        "Failed to initialize samplers: failed to parse grammar",
        "function_declarations[0].parameters.format: unknown; function_declarations[1].parameters.format: unknown",
    ],
)
async def test_schemas_are_simplified_when_no_one_tool_is_to_blame(server, connect, complaint):
    server.answers = [error(400, complaint)]
    model, tools = connect(server), (tool("a", URI), tool("b", URI))
    for _ in range(2):
        await model.complete(ask(tools=tools))
    assert [b'"format"' in seen.raw for seen in server.seen] == [True, False, False]
    assert offered(server)[-1] == ["a", "b"]


async def test_surplus_tools_are_left_out_but_not_natters_own(server, connect):
    request = ask(tools=(*(tool(f"t{n}") for n in range(128)), tool("listTools"), tool("loadSkill")))
    await connect(server, provider="groq").complete(request)
    [names] = offered(server)
    assert (len(names), names[-3:]) == (128, ["t125", "listTools", "loadSkill"])
    assert left_out_of(request) == dict.fromkeys(["t126", "t127"], "the provider takes at most 128 tools")


@pytest.mark.parametrize(
    "complaint",
    [
        "Invalid 'tools': array too long. Expected an array with maximum length 2, but got an array with length 3",
        "'tools' : maximum number of items is 2",
        "tools[0].function_declarations: [FIELD_INVALID] At most 2 function declarations can be specified.",
    ],
)
async def test_a_limit_on_tools_is_learnt_as_a_number(server, connect, complaint):
    server.answers = [error(400, complaint)]
    model = connect(server)
    for tools in (TOOLS, TOOLS, TOOLS[1:]):
        await model.complete(ask(tools=tools))
    assert offered(server) == [["a", "b", "c"], ["a", "b"], ["a", "b"], ["b", "c"]]


async def test_a_history_with_calls_gets_a_placeholder_where_a_tool_is_demanded(server, connect):
    server.answers = [error(400, "The toolConfig field must be defined when using toolUse and toolResult blocks.")]
    model, called = connect(server), assistant(ToolCall("1", "a", {}))
    for history in ([user(), called, *results(called)], [user(), called, *results(called), user()], [user()]):
        await model.complete(ask(*history))
    assert offered(server) == [[], ["noTools"], ["noTools"], []]


async def test_claude_gets_other_names_for_arguments_and_the_tool_gets_its_own(server, connect):
    schema = {"properties": {"$top": {"type": "integer"}, "@top": {}, "top": {}}, "required": ["$top"]}
    model, tools = connect(server, api="anthropic"), (tool("list", schema),)
    await model.complete(ask(tools=tools))
    sent = server.body["tools"][0]["input_schema"]
    assert [name.isidentifier() for name in sent["properties"]] == [True] * 3
    assert sent["required"] == [next(iter(sent["properties"]))]

    written = {name: n for n, name in enumerate(sent["properties"])}
    block = [{"type": "tool_use", "id": "t", "name": "list", "input": {}}, {"partial_json": json.dumps(written)}]
    server.answers = [anthropic_sse(block, stop_reason="tool_use")]
    answer = await model.complete(ask(tools=tools))
    assert calls_of(answer) == [("list", {"$top": 0, "@top": 1, "top": 2})]
    await model.complete(ask(user(), answer, *results(answer), tools=tools))
    assert server.body["messages"][1]["content"][0]["input"] == written
