"""Input that waits for the run under way. It is not journaled: until it is answered, the inbox keeps it."""

import itertools

from natter.agent.errors import AgentError
from natter.conversation.inputs import Input, Prompt
from natter.conversation.settings import AgentSettings


class Waiting:
    """Steering and follow-ups in one line, in order of arrival. Only steering may overtake."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self.inputs: list[Input] = []

    def __contains__(self, input_id: str) -> bool:
        return any(one.id == input_id for one in self.inputs)

    def add(self, new: Input) -> None:
        steers = self._steers(new)
        limit = self._settings.max_steering if steers else self._settings.max_follow_ups
        if sum(self._steers(one) == steers for one in self.inputs) >= limit:
            raise AgentError("busy", f"{limit} {'steering messages' if steers else 'follow-ups'} are already waiting")
        self.inputs.append(new)

    def steering(self) -> list[Input]:
        """The messages that may join the run. None overtakes a command, which may change where it belongs."""
        return [one for one in itertools.takewhile(_is_prompt, self.inputs) if self._steers(one)]

    def take_steering(self) -> list[Input]:
        if not self.inputs:
            return []
        return self._take(self.steering()[: None if self._settings.steering == "all" else 1])

    def take_next(self) -> list[Input]:
        """A command, or the messages that start the next run."""
        if len(self.inputs) <= 1 or not _is_prompt(self.inputs[0]):
            return self._take(self.inputs[:1])
        steers = self._steers(self.inputs[0])
        drain = self._settings.steering if steers else self._settings.follow_ups
        alike = itertools.takewhile(lambda one: _is_prompt(one) and self._steers(one) == steers, self.inputs)
        return self._take(list(alike)[: None if drain == "all" else 1])

    def take_all(self) -> list[Input]:
        taken, self.inputs = self.inputs, []
        return taken

    def _take(self, taken: list[Input]) -> list[Input]:
        ids = {one.id for one in taken}
        self.inputs = [one for one in self.inputs if one.id not in ids]
        return taken

    def _steers(self, one: Input) -> bool:
        return isinstance(one.body, Prompt) and (one.body.mode or self._settings.default_mode) == "steer"


def _is_prompt(one: Input) -> bool:
    return isinstance(one.body, Prompt)
