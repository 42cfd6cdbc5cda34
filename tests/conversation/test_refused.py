"""What a provider refuses for good leaves the context, so that the next message works."""

import json

import pytest

from natter import AgentError, Image, Text
from natter.testing import call, fail
from tests.rig import user_texts
from tests.session.support import entry_saying
from tests.session.talk import Talk, sent, words

PNG = Image.from_bytes(b"\x89PNG\r\n\x1a\n" + bytes(30))


@pytest.fixture
async def talk():
    async with Talk() as talk:
        yield talk


def refusing(needle, message="not allowed", otherwise=lambda request: "ok"):
    return lambda request: fail(400, message) if needle in json.dumps(request) else otherwise(request)


async def is_refused(agent, content, code="llm_rejected"):
    with pytest.raises(AgentError) as raised:
        await agent.prompt(content)
    assert raised.value.code == code


async def test_a_refused_message_leaves_the_context_and_stays_in_the_journal(talk):
    talk.answer = refusing("forbidden")
    agent = await talk.agent()
    await agent.prompt([Text("one"), PNG])
    await is_refused(agent, "forbidden")
    await (await talk.agent()).prompt("two")

    assert user_texts(talk.last) == ["one", "two"] and PNG.url in json.dumps(talk.last)
    assert entry_saying(await talk.tree(), "forbidden")


async def test_a_corrupt_image_does_not_poison_the_history(talk):
    agent = await talk.agent()
    await agent.prompt("one")
    await is_refused(agent, [Text("look"), Image.from_bytes(b"no image", "image/png")])
    await agent.prompt("two")

    assert user_texts(talk.last) == ["one", "two"] and talk.model.refusals == ["invalid image data"]


@pytest.mark.parametrize(("explanation", "refusals"), [("this model takes no images", 1), ("bad request", 2)])
async def test_earlier_images_go_when_the_model_no_longer_takes_them(talk, explanation, refusals):
    agent = await talk.agent()
    await agent.prompt([Text("one"), PNG])
    talk.answer = refusing("image_url", explanation)
    for _ in range(refusals):
        await is_refused(agent, "two")

    assert (await agent.prompt("three")).text == "ok"
    assert "An image was here" in user_texts(talk.last)[0]


@pytest.mark.parametrize("result", ["forbidden", [Text("a chart"), PNG]], ids=["text", "image"])
async def test_a_refused_tool_result_is_replaced_and_its_call_stays(talk, result):
    def fetch():
        """Fetches a page."""
        return result

    answers = iter([call("fetch"), "ok"])
    needle, explanation = ("forbidden", "not allowed") if result == "forbidden" else ("image_url", "no images")
    talk.answer = refusing(needle, explanation, lambda request: next(answers))
    agent = await talk.agent(tools=[fetch])
    await is_refused(agent, "Fetch it")

    assert (await agent.resume()).text == "ok" and "provider refused" in sent(talk.last)
    assert [message["role"] for message in talk.last["messages"]] == ["system", "user", "assistant", "tool"]


@pytest.mark.parametrize(("status", "code"), [(401, "llm_rejected"), (503, "llm_unavailable")])
async def test_a_failure_that_is_not_about_the_content_keeps_the_message(talk, status, code):
    answers = iter([fail(status), "ok"])
    talk.answer = lambda request: next(answers)
    agent = await talk.agent()
    await is_refused(agent, "one", code)
    await agent.resume()

    assert user_texts(talk.last) == ["one"]


async def test_a_message_too_large_to_send_that_the_summariser_refuses_leaves_the_context(talk):
    talk.summarise = refusing("forbidden")
    agent = await talk.agent()
    await agent.prompt("one")
    await is_refused(agent, words(9000, "forbidden"))
    await agent.prompt("two")

    assert user_texts(talk.last) == ["one", "two"]


async def test_a_refused_message_that_a_compaction_kept_leaves_the_summary_in_place(talk):
    talk.answer = refusing("forbidden")
    agent = await talk.agent()
    await agent.prompt(words(2900))
    await is_refused(agent, words(200, "forbidden"))
    await agent.prompt("two")

    assert "<summary>" in sent(talk.last) and "forbidden" not in "".join(talk.summaries)


async def test_a_summary_that_the_provider_refuses_does_not_poison_the_history(talk):
    talk.answer, talk.summarise = refusing("forbidden"), lambda request: "They asked for something forbidden."
    agent = await talk.agent()
    await agent.prompt("one")
    await is_refused(agent, words(9000, "forbidden"))

    assert (await agent.prompt("two")).text == "ok"
    assert user_texts(talk.last) == ["two"]
