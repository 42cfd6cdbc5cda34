"""Tries other models when one fails for a reason of its own."""

from collections.abc import Sequence

from natter.agent.errors import ContextOverflow, FallbackOverflow, ModelRejected, ModelUnavailable
from natter.agent.messages import AssistantMessage
from natter.agent.model import Model, ModelRequest
from natter.llm.gate import Gate, Skipped
from natter.session.tokens import fixed_tokens, message_tokens

_FULLEST = 7 / 8  # of a window; the rest is for the answer


class WithFallbacks:
    """Goes by the name and the context window of the first model, which is tried first unless it keeps failing."""

    def __init__(self, first: Model, others: Sequence[Model]) -> None:
        self._first, self._others = first, others
        self.name = first.name
        self.context_window = first.context_window

    async def complete(self, request: ModelRequest) -> AssistantMessage:
        """Raises `FallbackOverflow` if a shorter history is the only thing left to try."""
        causes: list[str] = []
        too_small: list[int] = []
        # A skipped model goes to the end of the line, so that skipping never costs an answer.
        line = [(model, True) for model in (self._first, *self._others)]
        for place, (model, may_skip) in enumerate(line, 1):
            if causes:
                request.on_retry(len(causes), 0, f"{causes[-1]}; trying {model.name}")
            try:
                self._check_fits(request, model)
                if isinstance(model, Gate):
                    return await model.complete(request, may_skip=may_skip and place < len(line))
                return await model.complete(request)
            except (ModelUnavailable, ModelRejected, ContextOverflow) as failure:
                overflows = isinstance(failure, ContextOverflow)
                # A fallback's refusal must not cost the sender a message that the first model would take.
                if model is self._first and (
                    overflows or (isinstance(failure, ModelRejected) and failure.blames_content)
                ):
                    raise
                causes.append(f"{model.name}: {failure.message}")
                too_small += [model.context_window] if overflows else []
                line += [(model, False)] if isinstance(failure, Skipped) else []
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
