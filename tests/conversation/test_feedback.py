import json

import pytest

from natter import AgentError, Client


async def test_the_latest_feedback_on_an_answer_is_in_the_history_and_the_model_never_sees_it(rig):
    service = await rig.start()
    async with Client("ann", rig.nats_url, prefix=rig.prefix) as client:
        first, second, third = [(await client.ask(text)).entry_id for text in ("one", "two", "three")]
        await client.feedback(first, 1)
        reply = await client.feedback(first, -1, " Too terse. ")
        await client.feedback(second, 1)
        await client.feedback(third, -1, "Wrong.")
        await client.feedback(third, 0)
        await rig.stop(service)
        await rig.start()
        await client.ask("four")

    assert reply.result == {"entry_id": first, "score": -1, "comment": "Too terse."}
    assert (await rig.api("history", "ann"))["feedback"] == {
        first: reply.result,
        second: {"entry_id": second, "score": 1},
    }
    assert list((await rig.api("history", "ann", limit=2))["feedback"]) == [first]
    assert "terse" not in json.dumps(rig.model.requests)


async def test_an_answer_that_has_left_the_context_can_be_rated(new_agent):
    agent = new_agent()
    entry_id = (await agent.prompt("one")).entry_id
    await agent.command("reset")

    assert (await agent.command("feedback", entry_id=entry_id, score=1)).result == {"entry_id": entry_id, "score": 1}


async def test_feedback_that_cannot_be_used_is_refused_with_the_cause(new_agent):
    agent = new_agent()
    await agent.prompt("one")
    question, answer = agent.state.entry_ids

    for fields, cause in [
        ({"entry_id": "nope", "score": 1}, "has no entry 'nope'"),
        ({"entry_id": question, "score": 1}, "not that of an answer"),
        ({"entry_id": answer, "score": 5}, "score"),
        ({"entry_id": answer}, "score"),
        ({"entry_id": answer, "score": 1, "comment": "x" * 5000}, "`comment` has more than"),
    ]:
        with pytest.raises(AgentError, match=cause):
            await agent.command("feedback", **fields)
