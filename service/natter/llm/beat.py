"""Lets many streams sleep until the next beat on one timer."""

import asyncio

from natter.agent.deltas import next_beat


class Beat:
    def __init__(self) -> None:
        self._at = 0.0
        self._sleepers: list[asyncio.Future[None]] = []

    def wait(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        if (now := loop.time()) >= self._at or not self._sleepers:
            self._at, self._sleepers = next_beat(now), []
            loop.call_at(self._at, _wake, self._sleepers)
        self._sleepers.append(loop.create_future())
        return self._sleepers[-1]


def _wake(sleepers: list[asyncio.Future[None]]) -> None:
    for sleeper in sleepers:
        if not sleeper.cancelled():
            sleeper.set_result(None)
    sleepers.clear()
