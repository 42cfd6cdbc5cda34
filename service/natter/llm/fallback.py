"""Tries other models when one is unavailable."""

from collections.abc import Sequence

from natter.agent.errors import ModelRejected, ModelUnavailable
from natter.agent.messages import AssistantMessage
from natter.agent.model import Model, ModelRequest


class WithFallbacks:
    """Goes by the name and the context window of the first model, which every call tries first."""

    def __init__(self, first: Model, others: Sequence[Model]) -> None:
        self._first, self._others = first, others
        self.name = first.name
        self.context_window = first.context_window

    async def complete(self, request: ModelRequest) -> AssistantMessage:
        try:
            return await self._first.complete(request)
        except ModelUnavailable as failure:
            causes = [f"{self.name}: {failure.message}"]
        for model in self._others:
            request.on_retry(len(causes), 0, f"{causes[-1]}; trying {model.name}")
            try:
                return await model.complete(request)
            # A stand-in's refusal must not cost the sender a message that the first model would take.
            except (ModelUnavailable, ModelRejected) as failure:
                causes.append(f"{model.name}: {failure.message}")
        raise ModelUnavailable("; ".join(causes))

    async def aclose(self) -> None:
        for model in (self._first, *self._others):
            await model.aclose()
