"""Erases the sessions of one-off prompts, down to their subjects."""

import asyncio
import contextlib

from natter.agent.errors import Fenced
from natter.bus.jetstream import StoredMessage
from natter.bus.retention import Sweep
from natter.gateways.synadia.request import ONE_OFF
from natter.protocol.subjects import to_token

_PAUSES_S = (0, 0.05, 0.2, 1)


class OneOffSweep(Sweep):
    """No deletion marker is left, so a session stays while the inbox could deliver its prompt again."""

    async def run(self) -> None:
        """Finds those whose prompt nobody saw to its end."""
        stream, stem = self._names.journal_stream, self._names.journal(to_token(ONE_OFF))
        async for page in self._js.subject_pages(stream, self._names.journal("*")):
            async for last in self._last_of(stream, (subject for subject in page if subject.startswith(stem))):
                if last.time < self._cutoff and not await self._has_input(last.subject.rpartition(".")[2]):
                    await self._erase(last)

    async def erase_answered(self, sender_id: str) -> None:
        """The acknowledgement comes a moment after the reply. If it does not, a later `run` does the job."""
        token = to_token(sender_id)
        for pause_s in _PAUSES_S:
            await asyncio.sleep(pause_s)
            if not await self._has_input(token):
                if last := await self._js.last(self._names.journal_stream, self._names.journal(token)):
                    await self._erase(last)
                return

    async def _erase(self, last: StoredMessage) -> None:
        with contextlib.suppress(Fenced):  # another replica is at it
            await self._expire(last.subject.rpartition(".")[2], last.seq)
