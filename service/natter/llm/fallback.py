"""Tries other models when one fails for a reason of its own."""

from collections.abc import Sequence

from natter.agent.errors import ContextOverflow, FallbackOverflow, ModelRejected, ModelUnavailable
from natter.agent.messages import AssistantMessage
from natter.agent.model import Model, ModelRequest
from natter.session.tokens import fixed_tokens, message_tokens

_FULLEST = 7 / 8  # of a window; the rest is for the answer


class WithFallbacks:
    """Goes by the name and the context window of the first model, which every call tries first."""

    def __init__(self, first: Model, others: Sequence[Model]) -> None:
        self._first, self._others = first, others
        self.name = first.name
        self.context_window = first.context_window

    async def complete(self, request: ModelRequest) -> AssistantMessage:
        """Raises `FallbackOverflow` if a shorter history is the only thing left to try."""
        try:
            return await self._first.complete(request)
        except (ModelUnavailable, ModelRejected) as failure:
            if isinstance(failure, ModelRejected) and failure.blames_content:
                raise
            causes = [f"{self.name}: {failure.message}"]
        too_small: list[int] = []
        for model in self._others:
            request.on_retry(len(causes), 0, f"{causes[-1]}; trying {model.name}")
            try:
                self._check_fits(request, model)
                return await model.complete(request)
            # A fallback's refusal must not cost the sender a message that the first model would take.
            except (ModelUnavailable, ModelRejected, ContextOverflow) as failure:
                causes.append(f"{model.name}: {failure.message}")
                too_small += [model.context_window] if isinstance(failure, ContextOverflow) else []
        raise FallbackOverflow("; ".join(causes), max(too_small)) if too_small else ModelUnavailable("; ".join(causes))

    def _check_fits(self, request: ModelRequest, model: Model) -> None:
        """Some servers drop the start of a request that is too long, without a word."""
        if model.context_window >= self.context_window:
            return
        tokens = fixed_tokens(request.system_prompt, request.tools) + sum(map(message_tokens, request.messages))
        if tokens > model.context_window * _FULLEST:
            raise ContextOverflow(f"about {tokens} tokens are too many for its window of {model.context_window}")

    async def aclose(self) -> None:
        for model in (self._first, *self._others):
            await model.aclose()
