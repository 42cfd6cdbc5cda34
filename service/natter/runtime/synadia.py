"""Fits the Synadia gateway to a replica. Imported only with `synadia.enabled`."""

import datetime
import functools
import time

from natter.gateways.synadia.gateway import Gateway
from natter.gateways.synadia.one_offs import OneOffSweep
from natter.gateways.synadia.relay import Backend
from natter.runtime.api import Api, state_view
from natter.runtime.config import Config
from natter.runtime.replica import Replica
from natter.runtime.retention import repeat_sweep
from natter.tools.catalogue import erase_files

_LAST_CHUNKS_S = 0.5


class Synadia:
    def __init__(self, config: Config, replica: Replica, api: Api) -> None:
        self._config, self._replica = config, replica
        state_of = functools.partial(state_view, setup=replica.setup)
        backend = Backend(
            replica.js.connection, replica.names, api.load, state_of, "approve" in config.agent.chat_commands
        )
        self.gateway = Gateway(
            backend, config.synadia, config.nats.reply_subjects, config.limits.message_bytes, self._new_sweep
        )

    async def keep_sweeping(self) -> None:
        await repeat_sweep(self._new_sweep, self._is_sweeper, self._config.synadia.timeout_s)

    async def drain(self, deadline: float) -> None:
        """For when this replica's sessions have stopped. Waiting helps only if another replica carries them on."""
        others = self._replica.ownership.members.serving - {self._replica.setup.replica}
        await self.gateway.drain(max(deadline - time.monotonic() if others else 0, _LAST_CHUNKS_S))

    def _is_sweeper(self) -> bool:
        return self._replica.ownership.owns(0)

    def _new_sweep(self) -> OneOffSweep:
        """It spares a session for as long as some replica may still send its prompt again."""
        replica, keep = self._replica, datetime.timedelta(seconds=self._config.synadia.timeout_s)
        erase_workspace = functools.partial(erase_files, replica.setup.toolbox)
        return OneOffSweep(replica.js, replica.names, replica.inbox, keep, self._is_sweeper, erase_workspace)
