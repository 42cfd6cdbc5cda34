from hypothesis import given, strategies

from natter import AssistantMessage, Text, Usage, events
from natter.client.exchange import RunFilter

START = events.AgentStart(["m1"], run_id="r")


def update(offset, delta):
    return events.MessageUpdate("e", "text", offset, delta, run_id="r")


def end(text):
    return events.MessageEnd("e", "assistant", AssistantMessage([Text(text)], "end_turn", Usage()), run_id="r")


def deltas(*given):
    run = RunFilter("m1")
    passed_on = [mended for event in (START, *given) for mended in run.take(event)]
    return [event.delta for event in passed_on if isinstance(event, events.MessageUpdate)]


@given(strategies.text(max_size=12), strategies.lists(strategies.tuples(*[strategies.integers(0, 12)] * 2)))
def test_whatever_deltas_are_lost_or_repeated_the_text_comes_once(text, spans):
    updates = [update(start, text[start:stop]) for start, stop in spans if start <= len(text)]
    assert "".join(deltas(*updates, end(text), *updates)) == text


def test_the_text_starts_again_after_a_retry_or_a_takeover():
    for restart in (events.LlmRetry("e", 1, 0.5, "503", run_id="r"), events.AgentStart(["m1"], True, run_id="r")):
        assert deltas(update(0, "Try the"), restart, update(0, "A"), end("A red")) == ["Try the", "A", " red"]
