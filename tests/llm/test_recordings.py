"""Streams recorded from real providers. They are not part of the project, so these tests skip without them."""

import json
import random
from pathlib import Path

import pytest

from natter.agent.messages import Reasoning, text_of
from natter.llm.anthropic import MessageReader
from natter.llm.chat_completions import CompletionReader
from tests.llm.wire import ask, read, results, split, user

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "streams"
EXPECTED = json.loads((FOLDER / "expected.json").read_bytes()) if FOLDER.is_dir() else {}

pytestmark = pytest.mark.skipif(not EXPECTED, reason="the recorded streams are absent")


def outcome(message):
    assert not any(call.problem for call in message.calls)
    return {
        "text": text_of(message.content),
        "calls": [{"name": c.name, "arguments": c.arguments} for c in message.calls],
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_a_recording_reads_the_same_however_it_is_split(name):
    data = (FOLDER / name).read_bytes()
    reader = MessageReader if name.startswith("anthropic/") else CompletionReader
    cuts = sorted(random.Random(name).sample(range(len(data)), 40))
    ragged = [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    for packets in ([data], split(data, 1), ragged, split(data.replace(b"\n", b"\r\n"), 7)):
        message = read(*packets, reader=reader)
        assert outcome(message) == EXPECTED[name]
        assert message.usage.output_tokens > 0 or b'"usage":{' not in data


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.startswith("openai/")])
async def test_a_recorded_answer_can_be_replayed(name, strict, connect):
    strict.script = [(FOLDER / name).read_bytes(), "ok"]
    model = connect(strict)
    answer = await model.complete(ask())
    assert text_of((await model.complete(ask(user(), answer, *results(answer), user()))).content) == "ok"


@pytest.mark.parametrize("name", ["openrouter-anthropic-thinking-1", "vercel-claude-sonnet-4-sig-thinking-1"])
def test_streamed_reasoning_details_become_one_signed_block(name):
    message = read((FOLDER / "openai" / f"{name}.sse").read_bytes())
    [block] = message.replay["reasoning_details"]
    assert message.content[0] == Reasoning(block["text"])
    assert len(block["signature"]) > 100
