import datetime
import itertools
from types import SimpleNamespace

import pytest

import natter
from natter import AgentError, ConfigError
from natter.conversation import moment
from natter.demo import cards
from natter.testing import call
from tests.agents import look
from tests.conversation.test_schedules import soon
from tests.rig import text_of, until, user_texts

BOTH = {"prompt_time": True, "timezone": "Europe/Rome", "prompt_metadata": ["name", "language"]}
ANN = {"name": "Ann", "language": "fr", "timezone": "America/Toronto", "token": "hunter2"}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=datetime.datetime(2030, 5, 4, 1, 30, tzinfo=datetime.UTC).timestamp())
    monkeypatch.setattr(moment, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


def notes(request):
    return [line.partition("]")[0] for text in user_texts(request) for line in text.split("[Not from the user. ")[1:]]


async def test_each_request_begins_with_the_one_before_while_time_and_metadata_change(new_agent, scripted, clock):
    scripted.script = [call("look", {"value": "x"}), "a", "b", "c", "d", "e"]
    agent = new_agent(tools=[look], settings={"agent": BOTH})
    await agent.prompt("one", metadata=ANN)
    await agent.prompt("two")
    clock.now += 86400
    await agent.prompt("three")
    await agent.prompt("four", metadata={"language": None, "timezone": "asia/kolkata "})
    await new_agent(tools=[look], settings={"agent": BOTH}).prompt("from Bob")

    *anns, bobs = scripted.requests
    times, values = zip(*(note.split(". What the app says of the user") for note in notes(anns[-1])), strict=True)
    assert times == (
        "It is now Friday, 2030-05-03 21:30-04:00, in the time zone America/Toronto",
        "It is now Saturday, 2030-05-04 21:30-04:00, in the time zone America/Toronto",
        "It is now Sunday, 2030-05-05 07:00+05:30, in the time zone Asia/Kolkata",
    )
    assert [one.split()[-1] for one in values] == ['{"name":"Ann","language":"fr"}'] * 2 + ['{"name":"Ann"}']
    assert notes(bobs) == ["It is now Sunday, 2030-05-05 03:30+02:00, in the time zone Europe/Rome."]
    assert bobs["messages"][0] == anns[0]["messages"][0] and "hunter2" not in repr(anns)
    for earlier, later in itertools.pairwise(anns):
        assert later["messages"][: len(earlier["messages"])] == earlier["messages"]


@pytest.mark.parametrize("zone", ["Mars/Olympus", "../../etc/passwd", 7, {"name": "UTC"}, "America"])
async def test_an_unknown_zone_is_passed_over(new_agent, scripted, zone):
    await new_agent(settings={"agent": BOTH}).prompt("hi", metadata={"timezone": zone, "name": "x" * 5000})

    [note] = notes(scripted.requests[0])
    assert "Europe/Rome" in note and len(note) < 700


async def test_an_unknown_zone_in_the_configuration_stops_the_start(new_agent):
    with pytest.raises(ConfigError, match=r"agent\.timezone: 'Rome' is not an IANA time zone"):
        new_agent(settings={"agent": {"timezone": "Rome"}})


async def test_values_outlast_a_reset_and_their_removal_is_told(new_agent, scripted):
    agent = new_agent(settings={"agent": {"prompt_metadata": ["name"]}})
    assert (await agent.prompt("hi")).text == "heard hi"
    await agent.prompt("hi", metadata=ANN)
    await agent.reset()
    await agent.prompt("hi")
    await agent.prompt("hi", metadata={"name": None})

    kept, removed = notes(scripted.requests[-1])
    assert kept.endswith('{"name":"Ann"}') and "no longer holds" in removed


async def test_a_run_that_waited_a_schedule_and_a_helper_learn_the_time(new_agent, scripted, clock):
    scripted.script = [call("look", {"value": "x"}), "Looked.", call("ask_clerk", {"task": "date?"}), "May.", "Done."]
    sections = {"agent": BOTH | {"helpers": ["clerk"]}, "agents": {"clerk": {}}, "tools": {"approval": ["look"]}}
    agent = new_agent(tools=[look], settings=sections)
    reply = agent.follow_up("look", metadata=ANN)
    [asked] = await until(lambda: agent.state.pending_approvals)
    clock.now += 86400
    await agent.approve(asked.call_id)
    await reply
    clock.now += 86400
    await agent.command("schedule", content="Remind her.", at=soon())
    await until(lambda: len(scripted.requests) == 5)

    days = [notes(request)[-1].split()[3] for request in scripted.requests]
    assert days == ["Friday,", "Saturday,", "Sunday,", "Sunday,", "Sunday,"]
    assert "Ann" in notes(scripted.requests[3])[0]


async def test_before_run_gets_the_message_and_a_guard_gets_the_metadata(new_agent, scripted):
    prompts = []
    hook = SimpleNamespace(before_run=lambda run, start: prompts.extend(start.prompt))
    agent = new_agent(hooks=[hook, cards], settings={"agent": BOTH})
    await agent.prompt("hi", metadata=ANN)

    with pytest.raises(AgentError, match="`metadata` holds text that is not allowed"):
        await agent.prompt("hi", metadata={"name": 4111111111111111})
    assert prompts == [natter.UserMessage([natter.Text("hi")])] and len(scripted.requests) == 1


async def test_another_replica_knows_the_threads_values(rig, clock):
    replica = await rig.start(agent=BOTH)
    await rig.answer("ann", "one", metadata=ANN)
    await rig.crash(replica, forget=True)
    await rig.start(agent=BOTH)
    clock.now += 60

    await rig.answer("ann", "two")

    assert "21:31-04:00" in notes(rig.model.requests[-1])[-1] and "Ann" in notes(rig.model.requests[-1])[-1]
    assert text_of(rig.model.requests[-1]["messages"][-1]).endswith("two")
    assert (await rig.api("stats", "ann"))["user_messages"] == 2
