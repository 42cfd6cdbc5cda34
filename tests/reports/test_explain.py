import dataclasses
import json

import pytest

from natter import AgentError, Deferred, tool
from natter.agent.messages import text_of
from natter.cli.explain import lines_of
from natter.testing import call, fail, say
from tests.agents import look
from tests.cli.program import HOSTILE, natter
from tests.conversation.test_agents import HELPED
from tests.reports.support import PRICED, reports_of
from tests.rig import text_of as wire_text


def as_sent(request):
    """An explained request and one on the wire, in one form."""
    if isinstance(request, dict):
        tools = [(one["function"]["name"], one["function"]["description"]) for one in request.get("tools", [])]
        return tools, [(message["role"], wire_text(message)) for message in request["messages"]]
    messages = [(message.role, text_of(message.content)) for message in request.messages]
    return [(one.name, one.description) for one in request.tools], [("system", request.system_prompt), *messages]


def outline(steps):
    return [(step.kind, step.name, outline(step.steps)) if step.steps else (step.kind, step.name) for step in steps]


async def test_each_request_is_shown_as_it_was_sent_and_each_version_is_stored_once(rig):
    service = await rig.start([look], agent={"system_prompt": "Be brief.", "client_tools": True})
    first = await rig.ask("ann", "call look x")
    await rig.answer("bob", "hi")
    await rig.ask("ann", type="configure", tools=[])
    offer = [{"name": "locate", "description": "Finds the user.", "parameters": {"type": "object"}}]
    second = await rig.ask("ann", "and?", client_tools=offer)
    await rig.stop(service)
    service = await rig.start([look], agent={"system_prompt": "Be kind."})
    rig.model.script = [fail(400)]
    await rig.ask("ann", HOSTILE)
    await rig.stop(service)
    reports, sent = reports_of(rig), [as_sent(request) for request in rig.model.requests]

    for wanted, turn, number in [
        (first["id"], 1, 0),
        (first["entry_id"], 2, 1),
        (second["in_reply_to"][0], 1, 3),
        (None, 1, 4),
    ]:
        found = await reports.explain("ann", reply=wanted, turn=turn)
        assert (as_sent(found.request), found.request.model, found.caveats) == (sent[number], "scripted", [])
    assert len(await rig.js.subjects(rig.names.journal_stream, rig.names.journal("*.prompt"))) == 2

    async with natter("explain", "ann", "--nats", rig.nats_url, "--prefix", rig.prefix) as program:
        assert await program.finish() == 0, program.output
    assert (
        "    | Be kind." in program.output and "reply llm_rejected" in program.output and "\x1b" not in program.output
    )
    for wrong, cause in [
        ({"reply": "nope"}, "no run with"),
        ({"turn": 2}, "no turn 2"),
        ({"thread_id": "t"}, "no thread"),
    ]:
        with pytest.raises(AgentError, match=cause):
            await reports.explain("ann", **wrong)


async def test_what_hooks_changed_is_shown_or_said_and_senders_learn_nothing(rig):
    class Hooks:
        def before_run(self, run, start):
            return dataclasses.replace(start, system_prompt="For Ann.")

        def before_request(self, run, request):
            if request.turn == 2:
                return dataclasses.replace(request, messages=request.messages[1:], system_prompt="Other.", tools=())
            return None

    service = await rig.start([look], [Hooks()])
    await rig.answer("ann", "call look x")
    await service.recorder.flush()
    first, second = [await reports_of(rig).explain("ann", turn=turn) for turn in (1, 2)]

    assert first.request.system_prompt == "For Ann."
    assert first.caveats == ["The prompt, the tools or the hooks' changes were different in turn 2."]
    assert second.request.tools == [] and "system prompt" in second.caveats[0] and "the messages" in second.caveats[1]
    assert first.request.version not in json.dumps([await rig.api("history", "ann"), rig.events, rig.replies])


async def test_a_timeline_has_calls_helpers_waits_and_feedback_in_pages_of_runs(rig):
    @tool
    async def ticket() -> Deferred:
        """Opens one."""
        return Deferred("Open.")

    await rig.start([look, ticket], **HELPED | PRICED)
    reports, used = reports_of(rig), {"input_tokens": 1000, "output_tokens": 100}
    rig.model.script = [
        *[call("ask_research", {"task": "Dig."}, **used), say("Found it.", pace_s=0.02, **used), say("Done.", **used)],
        *[call("ticket"), "Still open.", "It is settled."],
    ]
    answer = await rig.ask("ann", "one")
    rig.send("ann", "two")
    waiting = await rig.event("tool_call_waiting")
    await rig.answer("ann", "three")
    assert [step.waits_for for step in (await reports.timeline("ann")).steps if step.waits_for] == ["result"]
    await rig.ask("ann", channel="control", type="resolve", call_id=waiting["call_id"], content="fixed")
    await rig.ask("ann", channel="control", type="append", role="note", content="Careful.", by="desk-2")
    await rig.ask("ann", type="feedback", entry_id=answer["entry_id"], score=-1, comment="Slow.")

    pages = [await reports.timeline("ann", limit=1)]
    while pages[0].next:
        pages.insert(0, await reports.timeline("ann", limit=1, before=pages[0].next))
    steps = (await reports.timeline("ann")).steps

    assert [step for page in pages for step in page.steps] == steps and len(pages) == 4
    helped = ("helper", "research", [("model", "scripted"), ("reply", "ok")])
    model = ("model", "scripted")
    assert outline(pages[0].steps) == [("message", "user"), model, helped, model, ("reply", "ok")]
    _, _, helper, rated, reply = pages[0].steps
    assert (helper.text, helper.usage.cost, reply.usage.input_tokens) == ("Found it.", 0.003, 3000)
    assert 0 < helper.steps[0].seconds <= helper.seconds <= reply.seconds
    assert rated.feedback.comment == "Slow." and (steps[-1].name, steps[-1].by) == ("note", "desk-2")
    assert not any(step.waits_for for step in steps)
    assert "| [feedback -1] Slow." in "\n".join(lines_of(await reports.explain("ann", reply=answer["id"])))
