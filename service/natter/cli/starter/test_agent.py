"""Runs the agent against a scripted model, so it needs no key and no NATS. Run it with `pytest`."""

import asyncio
import tomllib
from pathlib import Path

import tools

import natter
from natter.events import ToolApprovalRequested
from natter.testing import ScriptedModel, call

CONFIG = tomllib.loads(Path(__file__).with_name("natter.toml").read_text("utf-8-sig"))


async def notes_after_asking(*, approve):
    """The model adds a note and then lists the notes. Returns the list as the model was given it."""
    tools.NOTES.clear()
    script = [call("add_note", {"text": "Buy milk"}), call("list_notes"), "Done."]
    async with (
        ScriptedModel(script) as server,
        natter.Agent(
            natter.ChatModel("scripted", base_url=server.url),
            tools=[tools.list_notes, tools.add_note],
            system_prompt=CONFIG["agent"]["system_prompt"],
            settings={"tools": {"approval": CONFIG["tools"]["approval"]}},
        ) as agent,
    ):

        def decide(event):
            if isinstance(event, ToolApprovalRequested):
                agent.approve(event.call_id, approve)

        agent.subscribe(decide)
        await agent.prompt("Note that I must buy milk.")
    return server.requests[-1]["messages"][-1]["content"]


def test_an_approved_note_is_saved():
    assert "Buy milk" in asyncio.run(notes_after_asking(approve=True))


def test_a_refused_note_is_not_saved():
    assert asyncio.run(notes_after_asking(approve=False)) == "[]"
