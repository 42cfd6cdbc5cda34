"""Every later version must open `journal-v1.jsonl`: it is never regenerated. A new format gets a file of its own."""

import json
from pathlib import Path

import msgspec
import pytest

from natter.agent.settings import to_section
from natter.bus.settings import NatsSettings
from natter.bus.streams import ensure_streams
from natter.session.entries import FORMAT_VERSION
from tests.faults.audit import journal_items, stored
from tests.rig import text_of, until

FIXTURE = Path(__file__).parents[1] / "fixtures" / "journal-v1.jsonl"


@pytest.fixture
async def messages(rig, shop):
    """The fixture's messages, stored under their own sequences, since a split record names its parts by them."""
    await ensure_streams(rig.js, to_section(rig.sections()["nats"], NatsSettings))
    messages = [json.loads(line) for line in FIXTURE.read_text(encoding="utf-8").splitlines()]
    for message in messages:
        assert (
            await rig.js.publish(f"{rig.prefix}.{message['subject']}", message["data"].encode()) == message["sequence"]
        )
    await rig.start(python_tools=shop.tools)
    return messages


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


async def test_every_field_of_a_version_1_journal_is_read(rig, messages):
    written = []
    for record in (json.loads(one["data"]) for one in messages if one["subject"] == "journal.ann"):
        parts = "".join(messages[sequence - 1]["data"] for sequence in record.get("parts", ()))
        written += json.loads(parts) if parts else record["items"]
    assert len({item["type"] for item in written}) == 23
    assert holds(json.loads(msgspec.json.encode(await journal_items(rig.js, rig.names, "ann"))), written)


async def test_a_session_from_version_1_goes_on_where_it_stopped(rig, shop, messages):
    assert "outcome unknown" in await rig.answer("ann", "Buy another", id="m7")
    assert not shop.bought
    context = "|".join(map(text_of, rig.model.requests[0]["messages"]))
    for kept in ("They said hello.", "A regular customer", "bought Barbera", "about cheese", "long " * 1000):
        assert kept in context
    for dropped in ("Summarised away", "the branch that was left", "Refused by the provider"):
        assert dropped not in context
    assert await rig.answer("ann", "Summarised away", id="m1") == "First answer"
    assert (await rig.api("state", "ann"))["name"] == "Wine for Zoë"
    assert (await rig.answer("ann", "Thanks")).endswith("|Buy another|Thanks")


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"natter": FORMAT_VERSION + 1, "anything": "else"}, "written by a newer natter"),
        ({"natter": FORMAT_VERSION, "id": "x", "items": [{"type": "message"}]}, "damaged"),
    ],
    ids=["newer", "damaged"],
)
async def test_an_unreadable_record_gives_that_sender_an_error_and_changes_nothing(rig, in_memory, record, cause):
    await rig.start()
    if in_memory:
        await rig.answer("ann", "hello")
    await rig.js.publish(rig.names.journal("ann"), msgspec.json.encode(record))
    before, asked = await stored(rig.js, rig.names.journal_stream, ">"), len(rig.model.requests)
    for fields in ({"content": "hello again"}, {"type": "reset"}, {"type": "delete"}):
        assert cause in (await rig.ask("ann", **fields))["error"]["message"]
    assert await stored(rig.js, rig.names.journal_stream, ">") == before
    assert len(rig.model.requests) == asked
    await until(lambda: len(rig.dead) == 3)
    assert await rig.answer("bob", "hello") == "heard hello"
