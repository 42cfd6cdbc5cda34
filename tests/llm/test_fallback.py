"""Slots for each model, and skipping one that keeps failing."""

import asyncio
import contextlib

import pytest

from natter.agent.errors import ModelRejected, ModelUnavailable
from natter.agent.model import ModelRequest
from natter.llm import fallback
from natter.llm.fallback import WithFallbacks
from natter.llm.retry import FailedAttempt, with_retries
from natter.llm.settings import ModelSettings
from natter.runtime.observability.metrics import Metrics
from tests.llm.wire import RawServer, error


class Flaky:
    context_window = 1000

    def __init__(self, name, down=False, **settings):
        self.name, self.down, self.attempts, self.settings = name, down, 0, ModelSettings(**settings)

    async def complete(self, request):
        return await with_retries(self.attempt, request, self.settings)

    async def attempt(self, request):
        self.attempts += 1
        if request.get_api_key:
            await request.get_api_key(self.name)
        if self.down:
            raise FailedAttempt("down")
        return self.name


def ask(model, sender, **more):
    return model.complete(ModelRequest("", [], sender=sender, **more))


def pair(**settings):
    first, second = Flaky("first", True, **settings), Flaky("second", attempts=1)
    return first, second, WithFallbacks(fallback.CircuitBreaker(first, 1), [fallback.CircuitBreaker(second, 1)])


async def test_sleepers_hold_no_slot_and_move_to_the_fallback():
    first, second, model = pair(retry_wait_s=600, max_retry_wait_s=600)
    assert set(await asyncio.gather(*(ask(model, str(n)) for n in range(20)))) == {"second"}
    assert first.attempts == 3
    first.down, second.down = False, True
    assert await ask(model, "a") == "first"


async def test_a_skipped_model_is_tried_again(monkeypatch):
    monkeypatch.setattr(fallback, "_SKIP_S", 0)
    first, _, model = pair(attempts=1)
    assert [await ask(model, sender) for sender in "abcd"] == ["second"] * 4
    first.down = False
    assert await ask(model, "a") == "first"


@pytest.mark.parametrize(("senders", "key"), [("aaaaa", None), ("abcde", "own")])
async def test_a_senders_own_failures_get_nothing_skipped(senders, key):
    first, _, model = pair(attempts=2, retry_wait_s=0.001)
    for sender in senders:
        await ask(model, sender, get_api_key=lambda _: asyncio.sleep(0, key))
    first.down = False
    assert await ask(model, "z") == "first"


async def test_a_call_that_waits_to_retry_leaves_its_slot_to_the_next():
    model = fallback.CircuitBreaker(flaky := Flaky("lone", True, retry_wait_s=600, max_retry_wait_s=600), 1)
    failed = asyncio.Event()
    sleeper = asyncio.create_task(ask(model, "a", on_retry=lambda *_: failed.set()))
    await failed.wait()
    flaky.down = False
    assert await ask(model, "b") == "lone" and not sleeper.done()
    sleeper.cancel()


async def test_the_metric_shows_a_model_that_is_skipped():
    first, _, model = pair(attempts=1)
    metrics = Metrics()
    metrics.watch_models([model._first])
    seen = []
    for sender in "abc":
        await ask(model, sender)
        seen.append(metrics.registry.get_sample_value("natter_model_failing", {"model": first.name}))
    assert seen == [0, 0, 1]


async def test_a_lone_model_is_never_skipped():
    model = fallback.CircuitBreaker(flaky := Flaky("lone", True, attempts=1), 1)
    for sender in "abc":
        with contextlib.suppress(ModelUnavailable):
            await ask(model, sender)
    assert model.is_failing
    flaky.down = False
    assert await ask(model, "a") == "lone" and not model.is_failing


@pytest.mark.parametrize(("status", "raised"), [(404, ModelRejected), (402, ModelRejected), (503, ModelUnavailable)])
async def test_a_fallbacks_refusal_stands_if_waiting_cannot_help_the_first_model(server, connect, status, raised):
    async with RawServer() as spare:
        server.answers = [error(status, "not now") for _ in range(5)]
        spare.answers = [error(400, "Invalid image data") for _ in range(5)]
        first, second = (fallback.CircuitBreaker(connect(each, attempts=1), 1) for each in (server, spare))
        for sender in "abcde":  # The last two find the first model skipped.
            with pytest.raises(raised, match="Invalid image data") as failure:
                await ask(WithFallbacks(first, [second]), sender)
            assert raised is ModelUnavailable or failure.value.blames_content
