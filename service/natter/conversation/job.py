"""A piece of work that takes time, can be aborted and ends in one reply."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

import structlog
from msgspec.structs import replace

from natter.agent.errors import (
    AgentError,
    ContextOverflow,
    ModelRefused,
    ModelRejected,
    ModelUnavailable,
    Parked,
    StorageError,
    Suspended,
)
from natter.agent.events import Failure
from natter.agent.hooks import HookChain, RunInfo
from natter.agent.messages import AssistantMessage, Message, Usage, files_as_text, has_file
from natter.agent.model import ModelRequest
from natter.agent.run import Ending
from natter.agent.state import Joined, merged_metadata
from natter.conversation.setup import AgentDefinition, Setup
from natter.conversation.writer import SessionWriter
from natter.protocol.inputs import Input
from natter.session.images import ImageLimits, newest_images, stored_size
from natter.session.journal import Attempted

log = structlog.get_logger()

ABORTED = Ending("aborted", stop_reason="aborted")
_CAUSE_WITHHELD = "the model call failed; the cause is withheld, as it may quote text that is not for the sender"
_CRASHES_BEFORE_QUARANTINE = 2
_QUARANTINE_SIZES = (1, 16, 256)  # at the last attempt, the one before, and any earlier one


def joined(run_id: str, one: Input, inherited: dict[str, Any] | None = None) -> Joined:
    return Joined(
        run_id,
        one.id,
        one.arrived,
        one.metadata,
        bool(one.command),
        inherited,
        None,
        one.client_tools,
        one.output_schema,
    )


class Job(ABC):
    def __init__(self, setup: Setup, writer: SessionWriter, run_id: str, inputs: Iterable[Joined]) -> None:
        self.setup, self.writer, self.session = setup, writer, writer.session
        self.run_id = run_id
        self.inputs = list(inputs)
        self.error: AgentError | None = None
        self.summary_usage = Usage()
        self.is_suspending = False
        self._places = contextlib.ExitStack()
        self._only_waits = False

    @property
    def agent(self) -> AgentDefinition:
        return self.setup.agent_of(self.session.state.branch)

    @property
    def hooks(self) -> HookChain:
        return self.setup.agent_of(self.session.state.branch).hooks

    @property
    def info(self) -> RunInfo:
        name, metadata = self.writer.name, merged_metadata(self.inputs)
        return RunInfo(name.sender_id, self.run_id, self.input_ids, metadata, name.thread_id, self.agent.name)

    @property
    def input_ids(self) -> list[str]:
        return [one.input_id for one in self.inputs if not one.cause]

    async def attempt(self) -> Ending:
        """Raises only what leaves the job unanswered: a cancellation, `Suspended`, `Parked` or `StorageError`."""
        try:
            with self._places:
                await self._take_place(self.writer.limits.runs)
                await self._count_attempt()
                return await self.perform()
        except (Suspended, Parked, StorageError):
            raise
        except AgentError as error:
            self.error = error
        except Exception:
            log.exception("run_failed", session_id=self.session.id, message_id=self.inputs[0].input_id)
            self.error = AgentError("internal", "an unexpected error ended the run; the service's log has the details")
        result = {"given_up": True} if isinstance(self.error, GivenUp) else None
        reason = "content_filter" if isinstance(self.error, ModelRefused) else "error"
        is_providers = isinstance(self.error, ModelRejected | ModelUnavailable | ContextOverflow)
        message = _CAUSE_WITHHELD if is_providers and self.session.state.has_notes else self.error.message
        return Ending("error", stop_reason=reason, error=Failure(self.error.code, message), result=result)

    @abstractmethod
    async def perform(self) -> Ending: ...

    @abstractmethod
    def finish(self, ending: Ending) -> None:
        """Stages the reply, whether or not `perform` came to its end."""

    def suspend(self) -> bool:
        """Asks for a stop before the next step. True if no step is under way, so it may simply be cancelled."""
        self.is_suspending = True
        return self._only_waits

    def check_suspended(self) -> None:
        if self.is_suspending:
            raise Suspended

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For a wait that another replica might be spared, so that a suspension need not see it out."""
        self.check_suspended()
        self._only_waits = True
        try:
            yield
        finally:
            self._only_waits = False

    async def complete(self, model: str, request: ModelRequest) -> AssistantMessage:
        request.sender, request.waiting = self.session.id, self.waiting
        if self.session.state.has_notes:  # some providers quote the request in their errors
            on_retry = request.on_retry
            request.on_retry = lambda attempt, delay_s, _: on_retry(attempt, delay_s, _CAUSE_WITHHELD)
        self.check_suspended()
        return await self.setup.models[model].complete(request)

    async def _count_attempt(self) -> None:
        """Suspects run in ever smaller groups, and alone in the end, so that only the cause is given up."""
        input_id, replica = self.inputs[0].input_id, self.setup.replica
        crashes = self.session.state.crashes(input_id, replica)
        if crashes >= self.setup.settings.max_attempts:
            raise GivenUp(crashes)
        if crashes >= _CRASHES_BEFORE_QUARANTINE:
            log.warning("run_quarantined", session_id=self.session.id, message_id=input_id, crashes=crashes)
            size = _QUARANTINE_SIZES[: self.setup.settings.max_attempts - crashes][-1]
            await self._take_place(self.setup.quarantines.setdefault(size, asyncio.Semaphore(size)))
        self.session.stage(Attempted(input_id, replica))
        if crashes:
            await self.writer.save()

    async def _take_place(self, places: asyncio.Semaphore) -> None:
        with self.waiting() if places.locked() else contextlib.nullcontext():
            await places.acquire()
        self._places.callback(places.release)


class GivenUp(AgentError):
    def __init__(self, crashes: int) -> None:
        super().__init__("internal", f"given up: {crashes} replicas in a row went down while working on this input")


def answer_at_once(writer: SessionWriter, inputs: Sequence[Input], ending: Ending) -> None:
    writer.answer([joined("", one) for one in inputs], ending)


def with_images(job: Job, messages: Sequence[Message]) -> contextlib.AbstractAsyncContextManager[Sequence[Message]]:
    """Messages of the job's branch, with their newest images. Never nested, so no holder waits for another."""
    limits = job.session.image_limits
    if job.session.state.branch.has_files:
        messages = [_with_first_pages(one) for one in messages]
    if limits and job.session.state.branch.stored_image_bytes:
        return _read(job, messages, limits)
    return contextlib.nullcontext(messages)


def _with_first_pages(message: Message) -> Message:
    """Only a PDF that a model may read itself stays a file, so no other has to be fetched."""
    if isinstance(message, AssistantMessage) or not has_file(message.content):
        return message
    return replace(message, content=files_as_text(message.content, but_pdfs=True))


@contextlib.asynccontextmanager
async def _read(job: Job, messages: Sequence[Message], limits: ImageLimits) -> AsyncIterator[Sequence[Message]]:
    newest = newest_images(messages, limits.request_chars)
    async with contextlib.AsyncExitStack() as stack:
        if size := stored_size(newest):
            with job.waiting():
                await stack.enter_async_context(limits.hold(size))
        yield await job.session.read_images(newest)
