import asyncio

from natter.agent.messages import text_of
from natter.llm.beat import Beat
from natter.testing import say
from tests.llm.wire import ask


async def test_a_cancelled_sleeper_keeps_no_other_from_this_beat_or_the_next():
    beat, loop = Beat(), asyncio.get_running_loop()
    for _ in range(2):
        cancelled, patient = beat.wait(loop), beat.wait(loop)
        cancelled.cancel()
        assert not patient.done()
        assert await patient is None


async def test_many_fast_streams_are_each_read_whole_and_in_order(strict, connect):
    text, model = " ".join(map(str, range(30))), connect(strict)
    strict.script, heard = lambda request: say(text, pace_s=0.005), [[] for _ in range(64)]
    requests = [ask(on_delta=lambda _, piece, pieces=pieces: pieces.append(piece)) for pieces in heard]
    answers = await asyncio.gather(*map(model.complete, requests))
    assert {text_of(answer.content) for answer in answers} == {"".join(pieces) for pieces in heard} == {text}
