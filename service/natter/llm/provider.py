"""A model as an API's format, sent over a channel, with retries and with remedies for what a server refuses."""

import contextlib
import dataclasses
import os
import re
import time
import urllib.parse
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import structlog
from msgspec.structs import replace

from natter.agent.errors import AgentError, ConfigError, ModelRejected
from natter.agent.messages import AssistantMessage
from natter.agent.model import ModelRequest
from natter.agent.settings import HIDDEN, read_secret
from natter.agent.text import cut, parse_json
from natter.llm.api import Api, encode
from natter.llm.prices import DEFAULT_WINDOW, listed_prices, listing_of, priced
from natter.llm.reader import AnswerReader
from natter.llm.responses.request import prefers_responses
from natter.llm.retry import FailedAttempt, with_retries
from natter.llm.settings import ModelSettings, reads_pdf
from natter.llm.signatures import STALE_SIGNATURE, after_stale
from natter.llm.structured import OutputFormats, blames_format
from natter.llm.tool_selection import ToolSelection

log = structlog.get_logger()

_SECRET_NAME = re.compile(r"key|token|auth|secret|sig|code|cookie|password", re.IGNORECASE)
_POINTS_TO_RESPONSES = re.compile(r"v1/responses|responses api|chatCompletion operation does not work", re.IGNORECASE)

_UNSUPPORTED = re.compile(
    r"unsupported|not support|n't support|unknown|unrecognized|not permitted|not allowed|extra_forbidden|deprecated"
    r"|must be one of|invalid value|input should be|may only be|not enabled|is mandatory|only works in"
    r"|must be verified to generate",
    re.IGNORECASE,
)
_THINKING = ("reasoning_effort", "reasoning", "reasoning.effort", "thinking", "chat_template_kwargs", "output_config")
# How the Responses API speaks of an option where it gives the name only in another field.
_DESCRIBED = {
    "include": r"[Ee]ncrypted.content|['\"`]include['\"`]",
    "reasoning.summary": r"reasoning.summar|['\"`](summary|reasoning)['\"`]",
    "reasoning.effort": r"reasoning.effort|['\"`](reasoning|none|minimal|low|medium|x?high|max)['\"`]",
}
_RENAMED = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}

_REREAD_S = 5
_MIN_SECRET = 6
_ECHOED_KEY = re.compile(r"\bsk-[\w*.-]{8,}|\S*\*{4,}\S*|(?<=Bearer )\S{8,}")


class Channel(Protocol):
    """Carries requests to a model."""

    async def send(self, body: bytes, key: str, request: ModelRequest, reader: AnswerReader) -> None:
        """Gives the reader the answer, or raises `FailedAttempt` or an `AgentError`."""

    async def aclose(self) -> None: ...


class Endpoint:
    """One API of a server. It learns which tools and options the server refuses, and which signatures of a session."""

    def __init__(self, api: Api, channel: Channel) -> None:
        self.api, self.channel = api, channel
        self.formats = OutputFormats(api)
        self._refused: frozenset[str] = frozenset()

    async def ask(self, request: ModelRequest, key: str) -> AssistantMessage:
        """One attempt, in which a refused request is sent again without what was refused."""
        refused, sent, stale = self._refused, self._without_stale(request), False
        selection = self.api.tool_selector.first(request)
        natively = True
        while True:  # Each further round leaves out the signatures, the format, a tool or an option, so there are few.
            options = without(self.api.options(sent), refused)
            formatted = self.formats.applied(sent, natively=natively)
            try:
                answer = selection.restored(await self._send(formatted, options, selection, key))
                break
            except ModelRejected as refusal:
                if self.points_to_responses(refusal):
                    raise
                complaint = redacted(refusal.message, _secrets(self.api.settings, request, key))  # `doctor` shows it
                if STALE_SIGNATURE.search(refusal.message) and (unsigned := self._unsigned(sent)):
                    sent, stale = unsigned, True
                # Before the tools, so that one sender's schema cannot get everyone's tools simplified.
                elif formatted.output_schema is not None and blames_format(complaint):
                    natively = False
                elif following := self.api.tool_selector.after_refusal(selection, sent, complaint):
                    selection = following
                elif option := refused_option(options, refusal.message):
                    refused |= {option}
                else:
                    raise
        # Only success proves the cause: an error may merely have quoted a sender's words.
        self.api.tool_selector.accepted(selection, request)
        if not natively:
            self.formats.note_refused(request)
            log.warning("llm_option_refused", model=self.api.settings.model, option="output_schema")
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

    async def _send(
        self, request: ModelRequest, options: dict[str, Any], selection: ToolSelection, key: str
    ) -> AssistantMessage:
        body = self.api.body(request, options, selection)
        if request.edit_payload:
            body = encode(await request.edit_payload(parse_json(body)))
        reader = self.api.reader_for(request, options)
        await self.channel.send(body, key, request, reader)
        return reader.finish()


class Provider:
    """`responses` makes the same server's Responses endpoint, for a model that refuses chat completions."""

    def __init__(
        self, api: Api, channel: Channel, section: str, responses: Callable[[], Endpoint] | None = None
    ) -> None:
        self.settings = settings = api.settings
        self.name = settings.model
        self._listing = listing = listing_of(settings)
        self.context_window = settings.context_window or (listing.context_window if listing else 0) or DEFAULT_WINDOW
        self.reads_pdf = reads_pdf(settings)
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
        message = await with_retries(self._attempt, request, self.settings)
        if self._listing is None or self.settings.prices or message.usage.cost:
            return message
        usage = priced(message.usage, listed_prices(self._listing, message.usage.input_tokens))
        return replace(message, usage=usage)

    def constrains(self, schema: dict[str, Any], *, with_tools: bool = True) -> bool:
        """Whether the provider itself holds an answer to this schema."""
        endpoints = filter(None, (self._configured, self._responses))
        return all(endpoint.formats.native(schema, with_tools=with_tools) for endpoint in endpoints)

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


def without(options: dict[str, Any], refused: frozenset[str]) -> dict[str, Any]:
    """A limit on tokens that was refused under one name is tried under the other."""
    if not refused:
        return options
    renamed = {_RENAMED.get(name, name) if name in refused else name: value for name, value in options.items()}
    return {name: value for name, value in renamed.items() if _mark(name, value) not in refused}


def refused_option(sent: dict[str, Any], complaint: str) -> str | None:
    """The option that the complaint is about, in the form that `without` takes."""
    if not _UNSUPPORTED.search(complaint):
        return None
    named = [name for name in sent if re.search(_DESCRIBED.get(name, rf"\b{name}\b"), complaint)]
    if not named and re.search(r"\b(thinking|think|effort|reasoning is)\b", complaint, re.IGNORECASE):
        named = [name for name in reversed(sent) if name in _THINKING]
    return _mark(named[0], sent[named[0]]) if named else None


def _mark(name: str, value: Any) -> str:
    # A model that refuses one thinking level may take the others.
    return f"{name}={value}" if name in _THINKING else name


class ApiKey:
    """The key in a file, which is read again as it may be rotated, or else the one in a variable."""

    def __init__(self, variable: str, file: str | None, section: str) -> None:
        self._file, self._section = file, section
        self._read_at = time.monotonic()
        self._key = self._read(file) if file else self._checked(os.environ.get(variable, ""), "api_key_env")

    def current(self) -> str:
        if self._file and time.monotonic() - self._read_at > _REREAD_S:
            self._read_at = time.monotonic()
            with contextlib.suppress(ConfigError):  # it may be caught in the middle of being replaced
                self._key = self._read(self._file)
        return self._key

    def _read(self, file: str) -> str:
        return self._checked(read_secret(file, f"{self._section}.api_key_file"), "api_key_file")

    def _checked(self, key: str, setting: str) -> str:
        key = key.strip()
        if not (key.isascii() and key.isprintable()):
            raise ConfigError(f"{self._section}.{setting}: the key must be one line of ASCII")
        return key


def redacted(message: str, secrets: Iterable[str]) -> str:
    """A short message without the secrets, nor the half-masked keys that providers quote back."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET:
            message = message.replace(secret, HIDDEN)
        elif secret:
            message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, message)
    return _ECHOED_KEY.sub(HIDDEN, cut(message, 600))
