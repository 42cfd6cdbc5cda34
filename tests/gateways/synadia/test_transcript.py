from hypothesis import given
from hypothesis import strategies as st

from natter.agent.events import AgentStart, LlmRetry, MessageEnd, MessageUpdate, Reply
from natter.agent.messages import AssistantMessage, Text, ToolCall, Usage
from natter.client.exchange import RunFilter
from natter.gateways.synadia.transcript import Transcript

ATTEMPTS = st.lists(st.lists(st.text("ab", min_size=1, max_size=2), min_size=1, max_size=4), min_size=1, max_size=3)


def reply(text, stop_reason="end_turn"):
    fixed = {"id": "r", "kind": "answer", "sender_id": "s", "status": "ok", "role": "assistant", "timestamp": ""}
    return Reply(in_reply_to=["m"], content=[Text(text)], stop_reason=stop_reason, usage=Usage(), **fixed)


def message(entry_id, attempts, calls=()):
    """The events of one message, of whose attempts the last one succeeds."""
    for number, pieces in enumerate(attempts):
        if number:
            yield LlmRetry(entry_id, number, 0, "broken")
        for index, piece in enumerate(pieces):
            yield MessageUpdate(entry_id, "text", len("".join(pieces[:index])), piece)
    yield MessageEnd(
        entry_id, "assistant", AssistantMessage([Text("".join(attempts[-1])), *calls], "end_turn", Usage())
    )


def relayed(events, last):
    """What the caller ends with, or None for an error."""
    events, transcript = [AgentStart(["m"]), *events], Transcript()
    for event in events:
        event.run_id = "run"
    run = RunFilter("m")
    text = "".join(transcript.take(mended) for event in events for mended in run.take(event)) + transcript.finish(last)
    return None if transcript.is_wrong else text


@given(ATTEMPTS, st.sets(st.integers(0, 15)))
def test_whatever_is_lost_or_retried_the_text_is_right_or_known_to_be_wrong(attempts, lost):
    answer = "".join(attempts[-1])
    events = [event for index, event in enumerate(message("e", attempts)) if index not in lost]

    text = relayed(events, reply(answer))

    is_consistent = all(answer.startswith("".join(pieces)) for pieces in attempts)
    assert text == answer or (text is None and not is_consistent)


def test_a_repeated_event_or_a_stopped_run_does_not_say_the_words_twice():
    events = list(message("e", [["Let me ", "look."]], [ToolCall("c", "look", {})]))

    assert relayed([*events, events[-1]], reply("Let me look.", "stopped")) == "Let me look."
    assert relayed(events, reply("Let me look.")) == "Let me look.\n\nLet me look."
