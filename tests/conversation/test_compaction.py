import asyncio
import collections
import re

import pytest

from natter import (
    Agent,
    AgentError,
    AssistantMessage,
    Block,
    ChatModel,
    Hooks,
    Image,
    MemoryStore,
    Text,
    ToolCall,
    Usage,
)
from natter.agent.messages import paired
from natter.llm.fallback import WithFallbacks
from natter.llm.function import FunctionModel
from natter.session.compaction import SYSTEM_PROMPT
from natter.testing import ScriptedModel, call, fail, say
from natter.testing.model import count_tokens
from tests.rig import text_of, until
from tests.session.talk import Talk, is_summary, sent, words

PNG = Image.from_bytes(b"\x89PNG\r\n\x1a\n" + bytes(30))


@pytest.fixture
async def talk():
    async with Talk() as talk:
        yield talk


async def fill(agent, count=7, tokens=400, label="note"):
    """By default, to just short of where a window of 4,000 is compacted."""
    for number in range(count):
        await agent.prompt(words(tokens, f"{label}-{number}"))


def read(size: int) -> str:
    """Reads a text."""
    return words(size, "page")


def supplying(answer):
    class Supplier(Hooks):
        async def before_summary(self, run, request):
            return answer

    return Supplier()


async def hang(request):
    await asyncio.Event().wait()


async def test_older_history_is_summarised_in_time_and_the_journal_keeps_it(talk):
    agent = await talk.agent()
    await fill(agent)
    assert not talk.summaries

    reply = await agent.prompt(words(400, "latest"))

    assert talk.none_refused
    assert re.findall(r"note-(\d)", talk.summaries[0]) == list("012345")
    assert re.findall(r"summary 1|note-\d|latest", sent(talk.last)) == ["summary 1", "note-6", "latest"]
    (event,) = talk.compactions
    assert event.reason == "threshold" and event.tokens_after <= event.tokens_before // 2
    assert reply.usage.input_tokens > talk.last_tokens + 2000, "the summary is paid for too"
    assert sum(entry.type == "message" for entry in (await talk.tree()).entries.values()) == 16
    assert (await talk.agent()).state.messages == agent.state.messages


async def test_a_large_window_reserves_16384_tokens_and_keeps_20000(talk):
    talk.model.context_window = 128_000
    agent = await talk.agent(128_000)
    await fill(agent, 22, 5000)
    await agent.prompt(words(1300))
    assert not talk.summaries and talk.last_tokens > 111_300

    await agent.prompt(words(3500))
    assert len(talk.compactions) == 1 and 19_000 < talk.last_tokens < 20_100


async def test_the_providers_count_is_believed_over_the_estimate(talk):
    talk.answer = lambda request: say("ok", input_tokens=count_tokens(request) * 3)
    agent = await talk.agent()
    await fill(agent, 4, 300)

    assert [event.reason for event in talk.compactions] == ["threshold"]


@pytest.mark.parametrize("text", ["Червоне вино до сиру. ", "这瓶红酒配奶酪很好。", "ไวน์แดงกับชีส ", "🍷🧀 "])
async def test_other_scripts_fit_even_at_a_token_for_two_bytes(talk, text):
    def counted(request, answer):
        tokens = len(sent(request).encode()) // 2
        return say(answer, input_tokens=tokens) if tokens <= 4000 else fail(400, "prompt is too long")

    talk.answer = lambda request: counted(request, "ok")
    talk.summarise = lambda request: counted(request, text * 500)
    agent = await talk.agent()
    for size in [900] * 12 + [15_000, 900]:
        await agent.prompt(text * (size // len(text.encode())))

    assert talk.none_refused and len(talk.compactions) >= 3
    assert "\ufffd" not in "".join(talk.summaries)


async def test_each_summary_updates_the_one_before(talk):
    agent = await talk.agent()
    await fill(agent, 20)

    assert len(talk.summaries) >= 3 and "<previous-summary>" not in talk.summaries[0]
    for number, prompt in enumerate(talk.summaries[1:], 1):
        assert f"<previous-summary>\nsummary {number}\n" in prompt
    seen = re.findall(r"note-(\d+)", "".join(talk.summaries) + sent(talk.last))
    assert seen == [str(number) for number in range(20)], "each message is either summarised once, or kept"


async def test_an_overflow_error_is_compacted_away_when_the_window_is_smaller_than_configured(talk):
    agent = await talk.agent(128_000)
    await fill(agent, 12)

    assert talk.statuses.count(400) >= 1 and not talk.model.refusals
    assert [event.reason for event in talk.compactions] == ["overflow"]
    assert "note-11" in sent(talk.last)


async def test_one_message_larger_than_the_window_is_read_in_pieces(talk):
    agent = await talk.agent()
    await agent.prompt(" ".join(f"<{number}>" for number in range(8000)))

    pieces = [re.search(r"<conversation>\n(.*)\n</conversation>", one, re.DOTALL)[1] for one in talk.summaries]
    assert talk.none_refused and len(pieces) > 3
    assert re.findall(r"<(\d+)>", "".join(pieces)) == [str(number) for number in range(8000)]
    assert f"summary {len(pieces)}" in sent(talk.last)


async def test_a_backlog_larger_than_the_window_is_answered(talk):
    agent = await talk.agent()
    replies = await asyncio.gather(*(agent.steer(words(900, f"note-{number}")) for number in range(12)))

    assert talk.none_refused and {reply.text for reply in replies} == {"ok"}
    assert len({reply.id for reply in replies}) <= 2 and "note-11" in sent(talk.last)


@pytest.mark.parametrize("size", [300, 9000])
async def test_a_run_whose_tool_results_outgrow_the_window_carries_on(talk, size):
    turns = iter([*(call("read", {"size": size + turn}) + call("read", {"size": 200}) for turn in range(12)), "done"])
    talk.answer = lambda request: next(turns)
    agent = await talk.agent(tools=[read])

    assert (await agent.prompt("Read it all")).text == "done"
    assert talk.none_refused and len(talk.compactions) >= 2


async def test_an_image_that_the_model_has_yet_to_see_is_kept(talk):
    agent = await talk.agent()
    await fill(agent, 5)
    await agent.prompt([Text(words(100, "look")), PNG])

    assert talk.compactions and talk.last["messages"][-1]["content"][1]["type"] == "image_url"


@pytest.mark.parametrize("hooks", [[], [supplying(words(9000))]], ids=["model", "hook"])
async def test_a_summary_that_is_too_long_is_shortened(talk, hooks):
    talk.summarise = lambda request: words(9000)
    agent = await talk.agent(hooks=hooks)
    await fill(agent, 8)

    (event,) = talk.compactions
    assert talk.none_refused and event.tokens_after <= event.tokens_before // 2


FAILURES = {"down": lambda _: fail(503), "refusing": lambda _: fail(400), "blank": lambda _: say(" "), "hanging": hang}


@pytest.mark.parametrize("failure", FAILURES)
async def test_if_summarising_fails_nothing_is_lost(talk, failure):
    await fill(await talk.agent(), 7)
    talk.summarise = FAILURES[failure]
    agent = await talk.agent(llm={"first_token_timeout_s": 1} if failure == "hanging" else {})

    assert (await agent.prompt(words(400, "fits"))).text == "ok"
    with pytest.raises(AgentError) as raised:
        await agent.prompt(words(900, "overflows"))
    assert raised.value.code in ("llm_unavailable", "llm_rejected")
    assert len(agent.state.messages) == 17 and not talk.compactions

    talk.summarise = lambda request: "summary"
    talk.summaries.clear()
    assert (await (await talk.agent()).resume()).text == "ok"
    assert "note-0" in talk.summaries[0] and "overflows" in sent(talk.last)


async def test_a_hook_supplies_the_summary(talk):
    asked = []

    class Summariser(Hooks):
        async def before_summary(self, run, request):
            asked.append(request)
            return f"mine {len(asked)}"

    agent = await talk.agent(hooks=[Summariser()])
    await fill(agent, 8)
    await agent.command("compact", instructions="Keep prices")
    await agent.prompt("next")

    assert not talk.summaries and "mine 2" in sent(talk.last)
    assert (asked[0].kind, len(asked[0].messages)) == ("compaction", 11)
    assert (asked[1].previous_summary, asked[1].instructions) == ("mine 1", "Keep prices")


async def test_a_blank_summary_from_a_hook_leaves_it_to_the_model(talk):
    await fill(await talk.agent(hooks=[supplying(" \n")]), 8)
    assert "summary 1" in sent(talk.last)


@pytest.mark.parametrize(
    "options", [{"hooks": [supplying(Block("no"))]}, {"settings": {"compaction": {"enabled": False}}}]
)
async def test_without_compaction_only_the_message_that_overflows_is_refused(talk, options):
    agent = await talk.agent(**options)
    await fill(agent, 9)
    with pytest.raises(AgentError) as raised:
        await agent.prompt(words(900))

    assert raised.value.code == "context_overflow" and not talk.summaries
    assert (await agent.prompt("short")).text == "ok" and "note-0" in sent(talk.last)


async def test_compact_summarises_on_demand_or_says_why_not(talk):
    agent = await talk.agent()
    assert (await agent.command("compact")).result == {"compacted": False, "reason": "there is too little to summarise"}
    await fill(agent, 3)
    reply = await agent.command("compact", instructions="Keep the prices")

    assert reply.result["compacted"] and reply.result["tokens_after"] <= reply.result["tokens_before"] // 2
    assert "Keep the prices" in talk.summaries[0] and reply.usage.input_tokens > 800
    await fill(agent, 2)
    blocked = await talk.agent(hooks=[supplying(Block("not now"))])
    assert (await blocked.command("compact")).result == {"compacted": False, "reason": "not now"}


@pytest.mark.parametrize("on_demand", [False, True])
async def test_an_abort_during_compaction_changes_nothing(talk, on_demand):
    agent = await talk.agent()
    await fill(agent)
    before, talk.summarise = agent.state.messages, hang
    reply = agent.command("compact") if on_demand else agent.follow_up(words(400))
    await until(lambda: talk.summaries)
    await agent.abort()

    assert (await reply).status == "aborted" and agent.state.messages[:14] == before
    await until(lambda: talk.model.disconnects)
    talk.summarise = lambda request: "summary"
    assert (await agent.prompt(words(400))).text == "ok" and len(talk.compactions) == 1


async def test_settings_survive_also_those_made_while_it_is_under_way(talk):
    go_on = asyncio.Event()

    async def slowly(request):
        await go_on.wait()
        return "summary"

    def unused() -> str:
        """Is not active."""

    agent = await talk.agent(tools=[read, unused], models={"other": talk.chat_model(name="other")})
    await agent.command("configure", model="other", tools=["read"])
    await fill(agent, 4)
    talk.summarise, compacting = slowly, agent.command("compact")
    await until(lambda: talk.summaries)
    await agent.command("configure", thinking_level="high")
    go_on.set()
    await compacting

    await (await talk.agent(tools=[read, unused], models={"other": talk.chat_model(name="other")})).prompt("next")
    assert "note-0" not in sent(talk.last)
    assert (talk.last["model"], talk.last["reasoning_effort"]) == ("other", "high")
    assert [tool["function"]["name"] for tool in talk.last["tools"]] == ["read"]


async def test_a_switch_to_a_window_smaller_than_the_summary_is_made_without_a_refusal(talk):
    talk.model.context_window = 128_000
    talk.summarise = lambda request: words(7000, "long")
    agent = await talk.agent(128_000, models={"small": talk.chat_model(4000)})
    await fill(agent, 24, 5000)
    assert len(talk.compactions) == 1

    talk.model.context_window = 4000
    await agent.command("configure", model="small")
    assert (await agent.prompt("Still there?")).text == "ok"
    assert talk.none_refused and text_of(talk.last["messages"][-1]).endswith("Still there?")


async def test_a_system_prompt_that_fills_the_window_is_an_overflow_and_no_endless_compaction(talk):
    agent = await talk.agent(system_prompt=words(4100))
    with pytest.raises(AgentError) as raised:
        await agent.prompt(words(300))

    assert raised.value.code == "context_overflow" and len(talk.model.requests) <= 8


async def test_the_service_compacts_and_another_replica_carries_on_from_the_summary(rig):
    rig.model.context_window = 4000
    rig.model.script = lambda request: "the summary" if is_summary(request) else "ok"
    service = await rig.start(llm={"context_window": 4000})
    for number in range(8):
        await rig.answer("ann", words(400, f"note-{number}"))
    await rig.event("compaction", reason="threshold")
    await rig.stop(service)
    await rig.start(llm={"context_window": 4000})
    await rig.answer("ann", "again")

    assert re.findall(r"the summary|note-\d", sent(rig.model.requests[-1])) == ["the summary", "note-6", "note-7"]
    stats = await rig.api("stats", "ann")
    assert (stats["messages"], stats["compactions"]) == (18, 1)


async def test_ten_thousand_messages_run_in_4000_tokens_without_a_request_that_would_be_refused():
    """In process, as HTTP would take too long. tests/bench/cold_load.py does the same through the service."""
    sizes, unpaired, store = [], [], MemoryStore()

    async def model(request):
        texts = [part.text for message in request.messages for part in message.content if isinstance(part, Text)]
        sizes.append((len(request.system_prompt) + sum(map(len, texts))) // 4 + 50 * len(request.tools))
        unpaired.append(paired(request.messages) != request.messages)
        if request.system_prompt == SYSTEM_PROMPT:
            return AssistantMessage([Text(words(600))], "end_turn", Usage(sizes[-1], 600))
        parts = [ToolCall("", "read", {"size": 200})] * 3 if texts[-1].startswith("lookup") else [Text("ok")]
        return AssistantMessage(parts, "end_turn", Usage(sizes[-1], 20))

    async with Agent(FunctionModel(model, context_window=4000), tools=[read], store=store) as agent:
        for number in range(3572):
            await agent.prompt(words(40 + number * 37 % 300, "note" if number % 5 else "lookup"))

    kinds = collections.Counter(entry.type for entry in (await store.open("default")).entries.values())
    assert kinds["message"] >= 10_000 and kinds["compaction"] > 100
    assert 2500 < max(sizes) <= 4000 and not any(unpaired)


async def filled(talk, **options):
    agent = await talk.agent(**options)
    for number in range(3):
        await agent.prompt(words(700, f"wish-{number}"))
    return agent


@pytest.mark.parametrize(
    "first", [say("Allergic to", finish_reason="length"), words(3000)], ids=["cut off", "too long"]
)
async def test_a_summary_that_is_not_whole_is_asked_for_again_in_fewer_words(talk, first):
    summaries = iter([first, "Allergic to sulphites."])
    talk.summarise = lambda request: next(summaries)
    agent = await filled(talk)

    await agent.command("compact")
    await agent.prompt("And?")

    asked = [int(re.search(r"at most (\d+) words", prompt)[1]) for prompt in talk.summaries]
    assert "Allergic to sulphites." in sent(talk.last) and asked[1] < asked[0]


async def test_a_limit_that_is_meant_for_answers_does_not_keep_a_summary_from_being_written(talk):
    talk.summarise = lambda request: say("A summary", finish_reason="length" if request["max_tokens"] == 5 else None)
    agent = await filled(talk, llm={"max_tokens": 5})

    assert (await agent.command("compact")).result["compacted"]


@pytest.mark.parametrize("reason", ["length", "content_filter"])
async def test_a_summary_that_stays_cut_off_does_not_replace_the_history(talk, reason):
    talk.summarise = lambda request: say("Allergic to", finish_reason=reason)
    agent = await filled(talk)

    with pytest.raises(AgentError, match="summar"):
        await agent.command("compact")
    await agent.prompt("And?")

    assert "wish-0" in sent(talk.last)


async def test_after_an_overflow_a_summary_that_stays_cut_off_is_marked_so_and_the_session_goes_on(talk):
    talk.summarise = lambda request: say("Allergic to", finish_reason="length")
    agent = await filled(talk, window=100_000)

    assert (await agent.prompt(words(2000))).text == "ok"
    assert "Allergic to [the rest is lost]" in sent(talk.last)


@pytest.mark.parametrize("enabled", [True, False])
async def test_the_history_is_sized_for_the_fallback_that_gets_it(talk, enabled):
    async with ScriptedModel(lambda request: "ok") as large:
        first = ChatModel("large", base_url=large.url, api_key_env="", attempts=1)
        settings = {"compaction": {"enabled": enabled}}
        async with Agent(WithFallbacks(first, [talk.chat_model()]), settings=settings) as agent:
            for number in range(10):
                await agent.prompt(words(700, f"wish-{number}"))
            large.script = lambda request: fail(404, "The model does not exist.")
            outcome = (await asyncio.gather(agent.prompt("And?"), return_exceptions=True))[0]

            if enabled:
                assert outcome.text == "ok" and "summary" in sent(talk.last) and talk.last_tokens < 4000
            else:
                assert outcome.code == "llm_unavailable" and not talk.model.requests
                assert agent.state.messages[-1].content[0].text == "And?"
