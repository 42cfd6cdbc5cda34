"""A model as an API's format, sent over a channel, with retries and with remedies for what a server refuses."""

import dataclasses
import re
import urllib.parse
from collections.abc import Callable
from typing import Any, Protocol

import structlog

from natter.agent.errors import AgentError, ModelRejected
from natter.agent.messages import AssistantMessage
from natter.agent.model import ModelRequest
from natter.agent.text import parse_json
from natter.llm.api import Api, encode
from natter.llm.author import STALE_SIGNATURE, after_stale
from natter.llm.failures import FailedAttempt
from natter.llm.keys import ApiKey, redacted
from natter.llm.offers import Offer
from natter.llm.options import refused_option, without
from natter.llm.reader import AnswerReader
from natter.llm.responses import Responses, prefers_responses
from natter.llm.retry import with_retries
from natter.llm.settings import ModelSettings

log = structlog.get_logger()

_SECRET_NAME = re.compile(r"key|token|auth|secret|sig|code|cookie|password", re.IGNORECASE)
_POINTS_TO_RESPONSES = re.compile(r"v1/responses|responses api|chatCompletion operation does not work", re.IGNORECASE)


class Channel(Protocol):
    """Carries requests to a model."""

    async def send(self, body: bytes, key: str, request: ModelRequest, reader: AnswerReader) -> None:
        """Gives the reader the answer, or raises `FailedAttempt` or an `AgentError`."""

    async def aclose(self) -> None: ...


class Endpoint:
    """One API of a server. It learns which tools and options the server refuses, and which signatures of a session."""

    def __init__(self, api: Api, channel: Channel) -> None:
        self.api, self.channel = api, channel
        self._refused: frozenset[str] = frozenset()

    async def ask(self, request: ModelRequest, key: str) -> AssistantMessage:
        """One attempt, in which a refused request is sent again without what was refused."""
        refused, sent, stale = self._refused, self._without_stale(request), False
        offer = self.api.offers.first(request)
        while True:  # Each further round has the signatures, a tool or an option left out, so there are only a few.
            options = without(self.api.options(sent), refused)
            try:
                answer = offer.restored(await self._send(sent, options, offer, key))
                break
            except ModelRejected as refusal:
                if self.points_to_responses(refusal):
                    raise
                complaint = redacted(refusal.message, _secrets(self.api.settings, request, key))  # `doctor` shows it
                if STALE_SIGNATURE.search(refusal.message) and (unsigned := self._unsigned(sent)):
                    sent, stale = unsigned, True
                elif following := self.api.offers.after_refusal(offer, sent, complaint):
                    offer = following
                elif option := refused_option(options, refusal.message):
                    refused |= {option}
                else:
                    raise
        # Only success proves the cause: an error may merely have quoted a sender's words.
        self.api.offers.accepted(offer, request)
        for option in refused - self._refused:
            self._refused |= {option}
            log.warning("llm_option_refused", model=self.api.settings.model, option=option)
        if not stale:
            return answer
        log.info("llm_signatures_refused", model=self.api.settings.model)
        request.memo[self] = True
        request.memo.pop(self.api, None)  # The encoded history has the call IDs that went with the signatures.
        return after_stale(answer)

    def points_to_responses(self, refusal: ModelRejected) -> bool:
        """Whether chat completions were refused in favour of the Responses API."""
        return self.api.settings.api in ("openai", "nats") and bool(_POINTS_TO_RESPONSES.search(refusal.message))

    def _without_stale(self, request: ModelRequest) -> ModelRequest:
        if request.memo.get(self) is False:  # The usual history is searched once, not on every turn.
            return request
        length = self.api.author.stale_length(request.messages)
        request.memo[self] = length > 0
        if not length:
            return request
        return dataclasses.replace(request, messages=self.api.author.unsigned(request.messages, length))

    def _unsigned(self, request: ModelRequest) -> ModelRequest | None:
        """None if the history has nothing of this model's left."""
        messages = self.api.author.unsigned(request.messages, len(request.messages))
        return None if messages == list(request.messages) else dataclasses.replace(request, messages=messages, memo={})

    async def _send(self, request: ModelRequest, options: dict[str, Any], offer: Offer, key: str) -> AssistantMessage:
        body = self.api.body(request, options, offer)
        if request.edit_payload:
            body = encode(await request.edit_payload(parse_json(body)))
        api = self.api
        reader = (
            api.reader_for(request, options)
            if isinstance(api, Responses)
            else api.reader(request, api.settings, api.author)
        )
        await self.channel.send(body, key, request, reader)
        return reader.finish()


class Provider:
    """`responses` makes the same server's Responses endpoint, for a model that refuses chat completions."""

    def __init__(
        self, api: Api, channel: Channel, section: str, responses: Callable[[], Endpoint] | None = None
    ) -> None:
        self.settings = settings = api.settings
        self.name = settings.model
        self.context_window = settings.context_window
        default_variable = "" if settings.api == "nats" else api.dialect.key_variable or api.key_variable
        variable = default_variable if settings.api_key_env is None else settings.api_key_env
        self._key = ApiKey(variable, settings.api_key_file, section)
        self._configured = Endpoint(api, channel)
        self._make_responses = responses
        self._responses: Endpoint | None = None
        self._responses_first = responses is not None and prefers_responses(settings)
        self._on_responses = self._tools_without_reasoning = False

    async def complete(self, request: ModelRequest) -> AssistantMessage:
        """The whole answer, after any retries."""
        return await with_retries(self._attempt, request, self.settings)

    async def aclose(self) -> None:
        """Closes the connections."""
        await self._configured.channel.aclose()
        if self._responses:
            await self._responses.channel.aclose()

    async def _attempt(self, request: ModelRequest) -> AssistantMessage:
        key = (request.get_api_key and await request.get_api_key(self.name)) or self._key.current()
        try:
            return await self._ask(request, key)
        except (FailedAttempt, AgentError) as failure:
            self._redact(failure, request, key)
            raise failure from None

    async def _ask(self, request: ModelRequest, key: str) -> AssistantMessage:
        """A model that refuses chat completions names two remedies: the Responses API, or else no reasoning."""
        # A hook that edits the payload, perhaps to take secrets out, knows only the configured API's format.
        may_move = self._make_responses is not None and not request.edit_payload
        if may_move and self._on_responses:
            return await self._ask_responses(request, key)
        if self._tools_without_reasoning and request.tools:
            return await self._ask_without_reasoning(request, key)
        there = ""
        if may_move and self._responses_first:
            if not isinstance(moved := await self._try_responses(request, key), str):
                return moved
            there = moved
        try:
            answer = await self._configured.ask(request, key)
        except ModelRejected as refusal:
            if not self._configured.points_to_responses(refusal):
                raise
            hint = refusal.message
        else:
            self._responses_first &= not there
            return answer
        if may_move and not there:
            if not isinstance(moved := await self._try_responses(request, key), str):
                return moved
            there = moved
        try:
            return await self._ask_without_reasoning(request, key)
        except ModelRejected as refusal:
            if refusal.blames_content and not self._configured.points_to_responses(refusal):
                raise
        advice = f"On the Responses API, {there}" if there else 'This model needs api = "responses"'
        raise ModelRejected(f"{advice}. On chat completions, {hint}")

    async def _try_responses(self, request: ModelRequest, key: str) -> AssistantMessage | str:
        """The answer, or why the server, the key or the settings rule that API out."""
        try:
            return await self._ask_responses(request, key)
        except ModelRejected as refusal:
            if refusal.blames_content:
                raise
            return refusal.message

    async def _ask_responses(self, request: ModelRequest, key: str) -> AssistantMessage:
        assert self._make_responses
        self._responses = self._responses or self._make_responses()
        answer = await self._responses.ask(request, key)
        if not (self._on_responses or self._responses_first):
            log.info("llm_moved_to_responses", model=self.name)
        self._on_responses = True
        return answer

    async def _ask_without_reasoning(self, request: ModelRequest, key: str) -> AssistantMessage:
        answer = await self._configured.ask(dataclasses.replace(request, thinking_level="off"), key)
        if not self._tools_without_reasoning:
            self._tools_without_reasoning = True
            log.warning("llm_reasoning_turned_off", model=self.name, advice='set api = "responses" to keep it')
        return answer

    def _redact(self, failure: FailedAttempt | AgentError, request: ModelRequest, key: str) -> None:
        secrets = _secrets(self.settings, request, key)
        for error in (failure, failure.verdict if isinstance(failure, FailedAttempt) else None):
            if error:
                error.message = redacted(error.message, secrets)
                error.args = (error.message,)


def _secrets(settings: ModelSettings, request: ModelRequest, key: str) -> list[str]:
    in_url = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(settings.base_url or "").query))
    sent = {**in_url, **settings.query, **settings.headers, **(request.headers or {})}
    secrets = [key, *(value.removeprefix("Bearer ") for name, value in sent.items() if _SECRET_NAME.search(name))]
    secrets += [urllib.parse.quote_plus(secret) for secret in secrets]
    return secrets
