"""Fits the Synadia gateway to a replica. Imported only with `synadia.enabled`."""

import asyncio
import contextlib
import datetime
import functools
import time

from natter.agent.errors import Fenced
from natter.agent.events import Reply
from natter.bus.jetstream import StoredMessage
from natter.bus.retention import Sweep
from natter.cluster.router import trace_headers
from natter.gateways.synadia.gateway import Gateway
from natter.gateways.synadia.relay import Backend
from natter.gateways.synadia.request import ONE_OFF
from natter.protocol.responses import SessionState
from natter.protocol.subjects import to_token
from natter.runtime.api import Api
from natter.runtime.config import Config
from natter.runtime.replica import Replica
from natter.runtime.retention import repeat_sweep
from natter.runtime.views import state_view
from natter.tools.catalogue import erase_files

_LAST_CHUNKS_S = 0.5
_PAUSES_S = (0, 0.05, 0.2, 1)


class OneOffSweep(Sweep):
    """Erases the sessions of one-off prompts, down to their subjects.

    No deletion marker is left, so a session stays while the inbox could deliver its prompt again.
    """

    async def run(self) -> None:
        """Finds those whose prompt nobody saw to its end. One whose call still waits is not at its end."""
        stream, stem = self._names.journal_stream, self._names.journal(to_token(ONE_OFF))
        async for page in self._js.subject_pages(stream, self._names.journal("*")):
            async for last in self._last_of(stream, (subject for subject in page if subject.startswith(stem))):
                token = last.subject.rpartition(".")[2]
                with contextlib.suppress(Fenced):  # erased while it was being read
                    if last.time < self._cutoff and not (await self._has_input(token) or await self._has_future(token)):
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


class Synadia:
    """The gateway, with what only a replica can do for it: read sessions and erase them."""

    def __init__(self, config: Config, replica: Replica, api: Api) -> None:
        self._config, self._replica, self._api = config, replica, api
        backend = Backend(
            connection=replica.js.connection,
            prefix=replica.names.prefix,
            callers_may_approve="approve" in config.agent.chat_commands,
            trace_headers=trace_headers,
            read_state=self._read_state,
            read_reply=self._read_reply,
            erase_one_off=lambda sender_id: self._new_sweep().erase_answered(sender_id),
        )
        self.gateway = Gateway(backend, config.synadia, config.nats.reply_subjects, config.limits.message_bytes)

    async def keep_sweeping(self) -> None:
        await repeat_sweep(self._new_sweep, self._is_sweeper, self._config.synadia.timeout_s)

    async def drain(self, deadline: float) -> None:
        """For when this replica's sessions have stopped. Waiting helps only if another replica carries them on."""
        others = self._replica.ownership.members.serving - {self._replica.setup.replica}
        await self.gateway.drain(max(deadline - time.monotonic() if others else 0, _LAST_CHUNKS_S))

    async def _read_state(self, sender_id: str) -> SessionState:
        return state_view(await self._api.load(sender_id), self._replica.setup)

    async def _read_reply(self, sender_id: str, message_id: str) -> Reply | None:
        session = await self._api.load(sender_id)
        return await session.stored_reply(message_id) if session.has_reply(message_id) else None

    def _is_sweeper(self) -> bool:
        return self._replica.ownership.owns(0)

    def _new_sweep(self) -> OneOffSweep:
        """It spares a session for as long as some replica may still send its prompt again."""
        replica, keep = self._replica, datetime.timedelta(seconds=self._config.synadia.timeout_s)
        erase_workspace = functools.partial(erase_files, replica.setup.agent.toolbox)
        return OneOffSweep(replica.js, replica.names, replica.inbox, keep, self._is_sweeper, erase_workspace)
