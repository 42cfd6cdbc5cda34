import asyncio
import dataclasses
import datetime
import json
from types import SimpleNamespace
from typing import Literal

import msgspec
import pydantic
import pytest

import natter
from natter import AgentError, Client, ConfigError
from natter.demo import cards
from natter.protocol.responses import fit
from natter.testing import call, fail
from natter.tools.answer import AnswerSchema
from tests.agents import Gate, look, result_texts
from tests.rig import text_of, until

ORDER = {
    "type": "object",
    "properties": {"wine": {"type": "string"}, "bottles": {"type": "integer", "minimum": 1}},
    "required": ["wine", "bottles"],
}
SIX = {"wine": "Barbera", "bottles": 6}
NATIVE = {"structured_output": "native"}


def answer(data):
    return call("final_answer", data)


def tool_names(request):
    return [one["function"]["name"] for one in request.get("tools", ())]


async def error_of(reply):
    with pytest.raises(AgentError) as raised:
        await reply
    return raised.value.code, raised.value.message


async def test_a_tool_takes_the_answer_after_other_tools_and_only_in_that_run(new_agent, scripted):
    scripted.script = [call("look", {"value": "x"}), answer({"wine": "Barbera", "bottles": "6"}), "You are welcome."]
    agent = new_agent(tools=[look])

    reply, thanked = await agent.prompt("order", output_schema=ORDER), await agent.prompt("thanks")

    assert (reply.data, json.loads(reply.text), reply.stop_reason) == (SIX, SIX, "end_turn")
    assert (await agent.command("feedback", entry_id=reply.entry_id, score=1)).status == "ok"
    assert thanked.data is None
    assert list(map(tool_names, scripted.requests)) == [["look", "final_answer"]] * 2 + [["look"]]
    assert "response_format" not in scripted.requests[0]


async def test_a_provider_that_can_is_given_the_schema_and_its_answer_is_still_checked(new_agent, scripted):
    scripted.script = [call("look", {"value": "x"}), json.dumps(SIX | {"bottles": 0}), json.dumps(SIX)]

    reply = await new_agent(NATIVE, tools=[look]).prompt("order", output_schema=ORDER)

    assert reply.data == SIX
    for request in scripted.requests:
        assert tool_names(request) == ["look"]
        assert list(request["response_format"]["json_schema"]["schema"]["properties"]) == ["wine", "bottles"]
    assert "bottles: the value is less than the minimum of 1" in text_of(scripted.requests[-1]["messages"][-1])


@pytest.mark.parametrize("written", ["{}", "Here:\n```json\n{}\n```\nEnjoy {{it}}.", "Sure! {} Anything else?"])
async def test_json_in_text_counts_as_the_answer(new_agent, scripted, written):
    scripted.script = [written.format(json.dumps(SIX))]

    assert (await new_agent().prompt("order", output_schema=ORDER)).data == SIX


@pytest.mark.parametrize("last", ["Six.", answer({"wine": "Barbera"}), call("final_answer", '{"wine" ]')])
async def test_the_tries_are_bounded_for_each_run(new_agent, scripted, last):
    scripted.script = ["Six.", answer({}), last, "Six.", answer({}), answer(SIX)]
    agent = new_agent()

    code, message = await error_of(agent.prompt("order", output_schema=ORDER))

    assert (code, len(scripted.requests)) == ("invalid_output", 3) and "does not fit" in message
    assert "by calling final_answer" in text_of(scripted.requests[1]["messages"][-1])
    assert (await agent.prompt("again", output_schema=ORDER)).data == SIX


async def test_an_answer_beside_another_call_is_not_final(new_agent, scripted):
    scripted.script = [answer(SIX | {"bottles": 1}) + call("look", {"value": "x"}), answer(SIX)]

    assert (await new_agent(tools=[look]).prompt("order", output_schema=ORDER)).data == SIX


async def test_a_tool_that_ends_the_run_has_to_give_the_data(new_agent):
    def show(value: str) -> natter.ToolResult:
        """Shows it."""
        return natter.ToolResult.text(value, terminate=True)

    agent = new_agent(tools=[show])

    assert (await agent.prompt(f"call show {json.dumps(SIX)}", output_schema=ORDER)).data == SIX
    assert (await error_of(agent.prompt("call show six", output_schema=ORDER)))[0] == "invalid_output"


@dataclasses.dataclass
class Order:
    wine: str
    bottles: int


class Delivery(msgspec.Struct):
    day: datetime.date
    orders: list[Order]


class Region(pydantic.BaseModel):
    name: str
    parts: list["Region"] = []

    @pydantic.field_validator("name")
    @classmethod
    def exists(cls, name):
        assert name != "Atlantis", "no such place"
        return name


@pytest.mark.parametrize("llm", [{}, NATIVE], ids=["tool", "native"])
@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        (Order, SIX, Order("Barbera", 6)),
        (list[Order], {"value": [SIX]}, [Order("Barbera", 6)]),
        (Order | None, {"value": None}, None),
        (bool, {"value": False}, False),
        (Literal["red", "white"], {"value": "Red"}, "red"),
        (Delivery, {"day": "2030-05-01", "orders": []}, Delivery(datetime.date(2030, 5, 1), [])),
        (Region, {"name": "Italy", "parts": [{"name": "Asti"}]}, Region(name="Italy", parts=[Region(name="Asti")])),
    ],
)
async def test_output_returns_that_type(new_agent, scripted, llm, kind, given, expected):
    scripted.script = lambda request: answer(given) if tool_names(request) else json.dumps(given)

    assert await new_agent(llm).prompt("which?", output=kind) == expected
    assert len(scripted.requests) == 1


async def test_a_wrong_date_is_mended_and_a_types_own_refusal_is_named(new_agent, scripted):
    scripted.script = [answer({"day": day, "orders": []}) for day in ("1 May", "2030-05-01")]
    agent = new_agent()
    assert (await agent.prompt("when?", output=Delivery)).day.month == 5

    scripted.script = [answer({"name": "Atlantis"})]
    code, message = await error_of(agent.prompt("where?", output=Region))
    assert code == "invalid_output" and "no such place" in message
    with pytest.raises(ConfigError, match="no Event can be made from JSON"):
        await agent.prompt("what?", output=asyncio.Event)
    await agent.command("pause")
    assert "paused" in (await error_of(agent.prompt("still?", output=Order | None)))[1]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": 7}, "`output_schema`: "),
        ({"type": "object", "properties": 7}, "`output_schema`: "),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"$ref": "wine.json"}, "not a path in the schema"),
        ({"$ref": 7}, "not a path in the schema"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"type": "object", "unevaluatedProperties": False}, "unevaluatedProperties is not supported"),
        ({"description": "x" * 70_000}, "more than 65536 bytes"),
        ("object", "must be a mapping"),
    ],
)
async def test_a_schema_that_cannot_be_used_is_refused_with_the_cause(new_agent, scripted, schema, cause):
    assert cause in (await error_of(new_agent().prompt("order", output_schema=schema)))[1]
    assert not scripted.requests


def test_references_to_the_top_survive_in_an_answer_that_is_no_object():
    nested = AnswerSchema({"type": "array", "items": {"anyOf": [{"type": "integer"}, {"$ref": "#"}]}})

    assert nested.from_text("[1, [2, [3]]]") == [1, [2, [3]]]
    with pytest.raises(ValueError, match="not of type"):
        nested.from_text("[1, [true]]")


DOUBLING = {f"a{n}": {"allOf": [{"$ref": f"#/$defs/a{n + 1}"}] * 2} for n in range(60)} | {"a60": {}}
TWICE_AT_EACH_LEVEL = {"type": "array", "items": {"allOf": [{"$ref": "#"}] * 2}}


@pytest.mark.parametrize("schema", [{"$ref": "#/$defs/a0", "$defs": DOUBLING}, {"$ref": "#"}, TWICE_AT_EACH_LEVEL])
def test_a_check_that_would_not_end_is_not_begun(schema):
    with pytest.raises(ValueError, match="too long to check"):
        AnswerSchema(schema).from_text("[" * 50 + "]" * 50)


async def test_data_passes_the_guards_however_it_is_escaped(new_agent, scripted):
    scripted.script = ['{"wine": "4111\\u00201111\\u00201111\\u00201111", "bottles": 6}']

    reply = await new_agent(hooks=[cards]).prompt("order", output_schema=ORDER)

    assert reply.data == {"wine": "[card number]", "bottles": 6}


async def test_a_hook_that_takes_the_tool_away_leaves_the_schema_in_the_prompt(new_agent, scripted):
    scripted.script = [json.dumps(SIX)]
    no_tools = SimpleNamespace(before_request=lambda run, request: dataclasses.replace(request, tools=[]))

    assert (await new_agent(hooks=[no_tools]).prompt("order", output_schema=ORDER)).data == SIX
    assert '"bottles"' in text_of(scripted.requests[0]["messages"][0])


async def test_continue_and_a_handoff_keep_the_schema(new_agent, scripted):
    scripted.script = [fail(401, "no key"), call("transfer_to_shop"), answer(SIX)]
    agent = new_agent(settings={"agent": {"handoffs": ["shop"]}, "agents": {"shop": {}}})
    await error_of(agent.prompt("order", output_schema=ORDER))

    reply = await agent.resume()

    assert (reply.data, reply.agent) == (SIX, "shop")


async def test_a_call_that_is_left_open_brings_the_data_later(new_agent, scripted):
    def later() -> natter.Deferred:
        """Answers later."""
        return natter.Deferred()

    scripted.script = [call("later"), "Hello.", answer(SIX)]
    agent, replies = new_agent(tools=[later]), []
    agent.subscribe_replies(replies.append)
    first = agent.follow_up("order", output_schema=ORDER)
    [waiting] = await until(lambda: agent.state.waiting_calls)

    assert ((await agent.steer("hi")).text, (await first).stop_reason) == ("Hello.", "waiting")
    await agent.resolve(waiting.call_id, "six")
    assert [one.data for one in await until(lambda: [one for one in replies if one.cause])] == [SIX]
    assert result_texts(agent)[-1] == "The answer is in the right form."


async def test_messages_with_schemas_get_replies_of_their_own(rig):
    gate = Gate()
    rig.model.script = [call("write", {"value": "x"}), "Written.", answer(SIX), answer({"value": 6})]
    await rig.start([gate.tool], agent={"follow_ups": "all"})
    sent = [rig.send("ann", "write")]
    await until(lambda: gate.started)
    sent += [rig.send("ann", "order", output_schema=schema) for schema in (ORDER, {"type": "integer"})]
    assert (await rig.ask("ann", "odd", output_schema=[]))["error"]["code"] == "invalid_message"
    gate.open.set()

    assert [(await rig.reply(one)).get("data") for one in sent] == [None, SIX, 6]


async def test_a_crash_keeps_the_schema_and_gives_no_new_tries(rig):
    gate = Gate(read_only=True)
    rig.model.script = ["Six.", "Six!", call("write", {"value": "x"}), "Six?", answer(SIX)]
    replica = await rig.start([gate.tool])
    sent = rig.send("ann", "order", output_schema=ORDER)
    await until(lambda: gate.started)
    await rig.crash(replica, forget=True)
    gate.open.set()
    await rig.start([gate.tool])

    assert (await rig.reply(sent))["error"]["code"] == "invalid_output"
    async with Client("ann", rig.nats_url, prefix=rig.prefix) as client:
        for _ in range(2):
            assert await client.ask("order", output=Order, message_id="m2") == Order("Barbera", 6)


def test_data_is_never_cut_to_fit_a_message():
    data = ["wine"] * 700
    reply = {"content": [{"type": "text", "text": json.dumps(data)}], "data": data}

    assert json.loads(fit(reply, 8000)) == {"content": [], "data": data, "truncated": True}
    assert json.loads(fit(reply, 4000)).keys() == {"content", "truncated"}
