"""A model made of a user's own function."""

import dataclasses
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from natter.agent.callbacks import Callback
from natter.agent.errors import ModelUnavailable, NatterError
from natter.agent.messages import AssistantMessage, Reasoning, Text, ToolCall, storable
from natter.agent.model import DeltaKind, ModelRequest
from natter.agent.text import describe, new_id, plain, well_formed
from natter.llm.chat_completions import CompletionReader
from natter.llm.retry import FailedAttempt
from natter.llm.settings import ModelSettings
from natter.llm.signatures import ModelIdentity


class FunctionModel:
    """Awaits `function(request)` once for each model call, with no retries.

    It may return a string, an `AssistantMessage`, or a chat completion in any shape that natter reads.
    Unless it has streamed through `request.on_delta` itself, its answer is passed on as deltas.
    """

    def __init__(
        self,
        function: Callable[[ModelRequest], Awaitable[Any]],
        *,
        name: str | None = None,
        context_window: int = 128_000,
    ) -> None:
        async def on_the_loop(request: ModelRequest) -> Any:
            answer = function(request)
            return await answer if inspect.isawaitable(answer) else answer

        self.name: str = name or getattr(function, "__name__", None) or type(function).__name__
        self.context_window = context_window
        self._function = Callback(on_the_loop)

    async def complete(self, request: ModelRequest) -> AssistantMessage:
        """Calls the function, and makes an assistant message of what it returns."""
        streamed = False

        def on_delta(kind: DeltaKind, delta: str) -> None:
            nonlocal streamed
            streamed = True
            request.on_delta(kind, well_formed(delta))

        try:
            message = self._read(await self._function(dataclasses.replace(request, on_delta=on_delta)), request)
        except NatterError:
            raise
        except FailedAttempt as failure:
            raise failure.verdict or ModelUnavailable(failure.message) from None
        except Exception as error:
            raise ModelUnavailable(f"the model function failed: {describe(error)}") from error
        for part in () if streamed else message.content:
            if isinstance(part, Text | Reasoning) and part.text:
                request.on_delta("text" if isinstance(part, Text) else "reasoning", part.text)
        return message

    async def aclose(self) -> None:
        """Does nothing, since a function has no connection to close."""

    def _read(self, answer: Any, request: ModelRequest) -> AssistantMessage:
        if isinstance(answer, AssistantMessage):
            return _storable(answer)
        if hasattr(answer, "model_dump"):  # as the providers' own SDKs return
            answer = answer.model_dump()
        if not isinstance(answer, str | dict | list):
            raise FailedAttempt(f"the model function returned {type(answer).__name__}, which is no answer")
        reader = CompletionReader(
            ModelRequest("", (), request.tools), ModelSettings(), ModelIdentity("function", "", self.name)
        )
        reader.read_whole(plain(answer))
        return reader.finish()


def _storable(message: AssistantMessage) -> AssistantMessage:
    """A copy that is checked, is plain JSON, and has call IDs of natter's own. A refusal keeps no calls."""
    checked = storable(message)
    content = [
        msgspec.structs.replace(part, id=new_id(), provider_id=part.provider_id or part.id or None)
        if isinstance(part, ToolCall)
        else part
        for part in checked.content
        if not (isinstance(part, ToolCall) and checked.stop_reason == "content_filter")
    ]
    return msgspec.structs.replace(checked, content=content)
