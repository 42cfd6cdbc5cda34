import datetime
import json
import time
import zoneinfo

import pytest

from natter import AgentError, MemoryStore
from natter.agent.text import timestamp
from natter.conversation import schedules
from natter.session.journal import Scheduled
from natter.session.session import Session
from natter.testing import call
from natter.tools import reminders
from tests.agents import Gate, result_texts
from tests.conversation.test_waits import ticket, unasked, waiting
from tests.rig import echo, text_of, until


def soon(seconds=0.1):
    return timestamp(time.time() + seconds)


async def test_a_schedule_fires_once_and_one_that_is_replaced_or_removed_never(new_agent, scripted):
    agent = new_agent()
    later = unasked(agent)
    await agent.command("schedule", content="old", at=soon(0.5), schedule_id="a")
    await agent.command("schedule", content="removed", at=soon(0.5), schedule_id="b")
    await agent.command("schedule", content="wake up", at=soon(0.6), schedule_id="a")
    await agent.command("unschedule", schedule_id="b")

    [reply] = await until(lambda: later)
    assert (reply.text, reply.cause.type, reply.cause.id, reply.in_reply_to) == ("heard wake up", "schedule", "a", [])
    assert not agent.state.schedules and len(scripted.requests) == 1


async def test_it_waits_for_the_run_under_way_but_not_for_a_late_result(new_agent):
    gate = Gate()
    agent = new_agent(tools=[gate.tool, ticket])
    later, running = unasked(agent), agent.steer("call write x")
    await until(lambda: gate.started)
    await agent.command("schedule", content="first", at=soon(-1))
    assert not later
    gate.open.set()
    assert (await running).text == "tool said write(x)"
    await until(lambda: later)

    parked = agent.steer("call ticket 7")
    await waiting(agent)
    await agent.command("schedule", content="second", at=soon())
    assert (await parked).stop_reason == "waiting"
    await until(lambda: len(later) == 2)
    assert later[1].text.endswith("second") and agent.state.waiting_calls


async def test_times_that_were_missed_fire_once_in_all(new_agent, scripted):
    store = MemoryStore()
    session = await Session.load("default", store.journal("default"))
    session.stage(Scheduled("daily", "news", time.time() - 9 * 86400, "0 3 1 1 *", "UTC"))
    await session.commit()

    async with new_agent(store=store) as agent:
        later = unasked(agent)
        await until(lambda: later)
        await agent.wait_for_idle()
        assert len(scripted.requests) == 1 and agent.state.schedules[0].next_at > timestamp()


@pytest.mark.parametrize(
    ("cron", "start", "times"),
    [
        ("0 9 * * *", "2030-03-30T09:00+01:00", ["2030-03-31T09:00+02:00", "2030-04-01T09:00+02:00"]),
        ("30 2 * * *", "2030-03-30T02:30+01:00", ["2030-03-31T03:00+02:00", "2030-04-01T02:30+02:00"]),
        ("30 2 * * *", "2030-10-26T02:30+02:00", ["2030-10-27T02:30+02:00", "2030-10-28T02:30+01:00"]),
        ("30 2 * * *", "2030-10-27T02:10+01:00", ["2030-10-28T02:30+01:00"]),
        ("0 * * * *", "2030-10-27T01:30+02:00", ["2030-10-27T02:00+02:00", "2030-10-27T02:00+01:00"]),
    ],
    ids=["morning", "skipped hour", "repeated hour", "within the repeated hour", "hourly"],
)
def test_cron_keeps_local_time_through_clock_changes(cron, start, times):
    zone, fired = zoneinfo.ZoneInfo("Europe/Rome"), []
    schedule = Scheduled("s", "x", datetime.datetime.fromisoformat(start).timestamp(), cron, "Europe/Rome")
    for _ in times:
        schedule = schedules.after_firing(schedule)
        fired.append(datetime.datetime.fromtimestamp(schedule.next_at, zone).isoformat(timespec="minutes"))
    assert fired == times


@pytest.mark.parametrize("at", ["2033-05-01T09:00:00+02:00", "2033-05-01 07:00z", " 2033-05-01t07:00:00.000Z "])
async def test_the_ways_to_write_a_time(new_agent, at):
    agent = new_agent()
    local = await agent.command("schedule", content="x", at="2033-05-01T09:00", timezone="Europe/Rome")
    given = await agent.command("schedule", content="x", at=at)
    assert given.result["next_at"] == local.result["next_at"] == "2033-05-01T07:00:00.000Z"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"cron": "0 0 30 2 *"}, "cron"),
        ({"cron": "0 9 * * *", "timezone": "Mars/Olympus"}, "not an IANA time zone"),
        ({"at": "2020-01-01T00:00:00Z"}, "in the past"),
        ({"at": "9999-01-01T00:00:00Z"}, "10 years"),
        ({"at": "2033-05-01T09:00"}, "needs an offset"),
        ({"at": "01/05/2033"}, "RFC 3339"),
        ({}, "either `at` or `cron`"),
        ({"cron": "* * * * *", "content": " "}, "empty"),
        ({"cron": "* * * * *", "schedule_id": "other"}, "agent.max_schedules"),
    ],
)
async def test_a_bad_schedule_names_the_cause_and_changes_nothing(new_agent, fields, cause):
    agent = new_agent(settings={"agent": {"max_schedules": 1}})
    await agent.command("schedule", content="kept", cron="0 9 * * *", schedule_id="s")
    with pytest.raises(AgentError, match=cause):
        await agent.command("schedule", **{"content": "x", "schedule_id": "s"} | fields)
    assert [one.content for one in agent.state.schedules] == ["kept"]


async def test_the_model_sets_lists_and_cancels_only_the_senders_own_reminders(new_agent, scripted):
    def script(request):
        said = text_of(request["messages"][-1])
        return call(*json.loads(said)) if said.startswith('["') else echo(request)

    scripted.script = script
    agent = new_agent(settings={"tools": {"python": [reminders.__name__]}})
    later = unasked(agent)
    await agent.command("schedule", content="survey", cron="0 9 * * *", schedule_id="shop")
    await agent.prompt(json.dumps(["set_reminder", {"text": "water the vines", "cron": "0 8 * * 1"}]))
    await agent.prompt(json.dumps(["list_reminders", {}]))
    [own] = json.loads(result_texts(agent)[-1])

    assert "no schedule" in (await agent.prompt(json.dumps(["cancel_reminder", {"schedule_id": "shop"}]))).text
    await agent.prompt(json.dumps(["cancel_reminder", {"schedule_id": own["schedule_id"]}]))
    await agent.prompt(json.dumps(["set_reminder", {"text": "open the bottle", "at": soon(0.3), "cron": ""}]))
    assert "open the bottle" in (await until(lambda: later))[0].text
    assert [one.schedule_id for one in agent.state.schedules] == ["shop"]
