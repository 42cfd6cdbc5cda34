"""A piece of work that takes time, can be aborted and ends in one reply."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import structlog

from natter.agent.errors import AgentError, ModelRefused, Paused, StorageError
from natter.agent.events import Failure
from natter.agent.hooks import RunInfo
from natter.agent.messages import AssistantMessage, Usage
from natter.agent.model import ModelRequest
from natter.agent.run import Ending
from natter.conversation.inputs import Input, Prompt
from natter.conversation.ledger import Ledger
from natter.conversation.setup import Setup
from natter.session.notes import Attempted, Joined

log = structlog.get_logger()

ABORTED = Ending("aborted", stop_reason="aborted")

_CRASHES_BEFORE_QUARANTINE = 2


def joined(run_id: str, one: Input, inherited: dict[str, Any] | None = None) -> Joined:
    return Joined(run_id, one.id, one.arrived, one.metadata, not isinstance(one.body, Prompt), inherited)


class Job(ABC):
    def __init__(self, setup: Setup, ledger: Ledger, run_id: str, inputs: Iterable[Joined]) -> None:
        self.setup, self.ledger, self.session = setup, ledger, ledger.session
        self.run_id = run_id
        self.inputs = list(inputs)
        self.error: AgentError | None = None
        self.summary_usage = Usage()
        self.is_pausing = False
        self._quarantine = contextlib.ExitStack()
        self._waits_for_quarantine = False

    @property
    def info(self) -> RunInfo:
        metadata: dict[str, Any] = {}
        for one in self.inputs:
            metadata |= (one.inherited or {}) | (one.metadata or {})
        return RunInfo(self.session.id, self.run_id, self.input_ids, metadata)

    @property
    def input_ids(self) -> list[str]:
        return [one.input_id for one in self.inputs]

    async def attempt(self) -> Ending:
        """Raises only what stops the whole conversation: a cancellation, `Paused` or `StorageError`."""
        try:
            with self._quarantine:
                await self._count_attempt()
                return await self.perform()
        except (Paused, StorageError):
            raise
        except AgentError as error:
            self.error = error
        except Exception:
            log.exception("run_failed", session_id=self.session.id, message_id=self.inputs[0].input_id)
            self.error = AgentError("internal", "an unexpected error ended the run; the service's log has the details")
        result = {"given_up": True} if isinstance(self.error, GivenUp) else None
        reason = "content_filter" if isinstance(self.error, ModelRefused) else "error"
        return Ending("error", stop_reason=reason, error=Failure(self.error.code, self.error.message), result=result)

    @abstractmethod
    async def perform(self) -> Ending: ...

    @abstractmethod
    def finish(self, ending: Ending) -> None:
        """Stages the reply, whether or not `perform` came to its end."""

    def pause(self) -> bool:
        """Asks for a stop before the next step. True if nothing has begun, so it may simply be cancelled."""
        self.is_pausing = True
        return self._waits_for_quarantine

    def check_paused(self) -> None:
        if self.is_pausing:
            raise Paused

    def leave_quarantine(self) -> None:
        self._quarantine.close()

    @property
    def awaits_approval(self) -> bool:
        return False

    async def complete(self, model: str, request: ModelRequest) -> AssistantMessage:
        async with self.setup.model_slots:
            self.check_paused()
            return await self.setup.models[self.setup.model_name(model)].complete(request)

    async def _count_attempt(self) -> None:
        """Suspects run one at a time, so that a further crash is blamed only on the one that was running."""
        if self.awaits_approval:
            return
        input_id, replica = self.inputs[0].input_id, self.setup.replica
        crashes = self.session.state.crashes(input_id, replica)
        if crashes >= self.setup.agent.max_attempts:
            raise GivenUp(crashes)
        if crashes >= _CRASHES_BEFORE_QUARANTINE:
            log.warning("run_quarantined", session_id=self.session.id, message_id=input_id, crashes=crashes)
            await self._enter_quarantine(self.setup.quarantine)
        self.session.stage(Attempted(input_id, replica))
        if crashes:
            await self.ledger.save()

    async def _enter_quarantine(self, lock: asyncio.Lock) -> None:
        self._waits_for_quarantine = True
        await lock.acquire()
        self._waits_for_quarantine = False
        self._quarantine.callback(lock.release)


class GivenUp(AgentError):
    def __init__(self, crashes: int) -> None:
        super().__init__("internal", f"given up: {crashes} replicas in a row went down while working on this input")


def answer_at_once(ledger: Ledger, inputs: Sequence[Input], ending: Ending) -> None:
    ledger.answer([joined("", one) for one in inputs], ending)
