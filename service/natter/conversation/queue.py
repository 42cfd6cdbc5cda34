"""Input that waits for the run under way. It is not journaled: until it is answered, the inbox keeps it."""

import itertools
from collections.abc import Callable

from natter.agent.errors import AgentError
from natter.agent.guards import checked, checked_errors
from natter.agent.hooks import RunInfo
from natter.agent.messages import UserMessage, size_of
from natter.conversation.setup import Setup
from natter.conversation.writer import SessionWriter
from natter.protocol.inputs import Input

_FETCHED_BYTES = 8 << 20


class InputQueue:
    """Steering and follow-ups in one line, in order of arrival. Only steering may overtake."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._settings, self._servers = setup, setup.settings, setup.servers
        self.inputs: list[Input] = []

    def __contains__(self, input_id: str) -> bool:
        return any(one.id == input_id for one in self.inputs)

    @property
    def has_plain_message_next(self) -> bool:
        return bool(self.inputs) and _is_plain_message(self.inputs[0])

    def add(self, new: Input) -> None:
        steers = self._steers(new)
        limit = self._settings.max_steering if steers else self._settings.max_follow_ups
        if sum(self._steers(one) == steers for one in self.inputs) >= limit:
            raise AgentError("busy", f"{limit} {'steering messages' if steers else 'follow-ups'} are already waiting")
        self.inputs.append(new)

    def steering(self) -> list[Input]:
        """The messages that may join the run. None overtakes a command, which may change where it belongs."""
        return [one for one in itertools.takewhile(_is_message, self.inputs) if self._steers(one)]

    async def take_steering(self, writer: SessionWriter) -> list[Input]:
        return await self._take_fetched(self._next_steering, writer) if self.inputs else []

    async def take_next(self, writer: SessionWriter) -> list[Input]:
        """A command, or the messages that start the next run."""
        return await self._take_fetched(self._next, writer)

    async def _take_fetched(self, choose: Callable[[], list[Input]], writer: SessionWriter) -> list[Input]:
        """Messages stay in line while they are fetched, where an abort finds them. A step takes only so many bytes."""
        room = _FETCHED_BYTES
        while True:
            chosen = choose()
            ready = list(itertools.takewhile(self._is_here, chosen))
            if len(ready) == len(chosen) or (ready and room <= 0):
                return self._take(ready)
            room -= await self._fetch(chosen[len(ready)], writer)

    async def _fetch(self, one: Input, writer: SessionWriter) -> int:
        try:
            one.message = one.message or await writer.host.fetch(one)
            if self._servers and isinstance(one.message, UserMessage) and self._servers.names_prompt(one.message):
                hooks = self._setup.agent_of(writer.session.state.branch).hooks
                info = RunInfo(writer.name.sender_id, "", [one.id], one.metadata or {}, one.thread_id)
                async with checked_errors(hooks, info, (AgentError,)):
                    prompt = await self._servers.expand(one.message, writer.name)
                one.message, one.is_expanded = await checked("check_output", hooks, info, prompt), True
        except AgentError as error:
            if one in self.inputs:
                self.inputs.remove(one)
                writer.refuse(one, error)
                await writer.save()
            return 0
        return sum(map(size_of, one.message.content))

    def _next_steering(self) -> list[Input]:
        return self.steering()[: None if self._settings.steering == "all" else 1]

    def _next(self) -> list[Input]:
        if len(self.inputs) <= 1 or not _is_plain_message(self.inputs[0]):
            return self.inputs[:1]
        steers = self._steers(self.inputs[0])
        drain = self._settings.steering if steers else self._settings.follow_ups
        alike = itertools.takewhile(lambda one: _is_plain_message(one) and self._steers(one) == steers, self.inputs)
        return list(alike)[: None if drain == "all" else 1]

    def take_messages(self, mode: str | None) -> list[Input]:
        """The steering messages, the follow-ups, or with None both. Commands keep their place."""
        messages = filter(_is_message, self.inputs)
        return self._take([one for one in messages if mode is None or self._steers(one) == (mode == "steer")])

    def take_all(self) -> list[Input]:
        taken, self.inputs = self.inputs, []
        return taken

    def _take(self, taken: list[Input]) -> list[Input]:
        ids = {one.id for one in taken}
        self.inputs = [one for one in self.inputs if one.id not in ids]
        return taken

    def _steers(self, one: Input) -> bool:
        return _is_plain_message(one) and (one.mode or self._settings.default_mode) == "steer"

    def _is_here(self, one: Input) -> bool:
        if self._servers and not one.is_expanded and self._servers.names_prompt(one.message):
            return False
        return bool(one.command or one.message)


def _is_plain_message(one: Input) -> bool:
    """One with an `output_schema` joins no run, as a reply has room for one answer."""
    return not one.command and one.output_schema is None


def _is_message(one: Input) -> bool:
    return not one.command
