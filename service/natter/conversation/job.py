"""A piece of work that takes time, can be aborted and ends in one reply."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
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
_QUARANTINE_SIZES = (1, 16, 256)  # at the last attempt, the one before, and any earlier one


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
        self._only_waits = False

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
        """Asks for a stop before the next step. True if no step is under way, so it may simply be cancelled."""
        self.is_pausing = True
        return self._only_waits

    def check_paused(self) -> None:
        if self.is_pausing:
            raise Paused

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For a wait that another replica might be spared, so that a pause need not see it out."""
        self.check_paused()
        self._only_waits = True
        try:
            yield
        finally:
            self._only_waits = False

    def leave_quarantine(self) -> None:
        self._quarantine.close()

    @property
    def awaits_approval(self) -> bool:
        return False

    async def complete(self, model: str, request: ModelRequest) -> AssistantMessage:
        request.sender, request.waiting = self.session.id, self.waiting
        self.check_paused()
        return await self.setup.models[self.setup.model_name(model)].complete(request)

    async def _count_attempt(self) -> None:
        """Suspects run in ever smaller groups, and alone in the end, so that only the cause is given up."""
        if self.awaits_approval:
            return
        input_id, replica = self.inputs[0].input_id, self.setup.replica
        crashes = self.session.state.crashes(input_id, replica)
        if crashes >= self.setup.agent.max_attempts:
            raise GivenUp(crashes)
        if crashes >= _CRASHES_BEFORE_QUARANTINE:
            log.warning("run_quarantined", session_id=self.session.id, message_id=input_id, crashes=crashes)
            await self._enter_quarantine(self.setup.agent.max_attempts - crashes)
        self.session.stage(Attempted(input_id, replica))
        if crashes:
            await self.ledger.save()

    async def _enter_quarantine(self, attempts_left: int) -> None:
        size = _QUARANTINE_SIZES[:attempts_left][-1]
        places = self.setup.quarantines.setdefault(size, asyncio.Semaphore(size))
        with self.waiting():
            await places.acquire()
        self._quarantine.callback(places.release)


class GivenUp(AgentError):
    def __init__(self, crashes: int) -> None:
        super().__init__("internal", f"given up: {crashes} replicas in a row went down while working on this input")


def answer_at_once(ledger: Ledger, inputs: Sequence[Input], ending: Ending) -> None:
    ledger.answer([joined("", one) for one in inputs], ending)
