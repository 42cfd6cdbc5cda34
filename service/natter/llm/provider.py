"""A model as an API's format, sent over a channel, with retries."""

import dataclasses
import re
import urllib.parse
from typing import Any, Protocol

import msgspec
import structlog

from natter.agent.errors import AgentError, ModelRejected
from natter.agent.messages import AssistantMessage
from natter.agent.model import ModelRequest
from natter.agent.text import parse_json
from natter.llm.api import Api, encode
from natter.llm.failures import FailedAttempt
from natter.llm.keys import ApiKey, redacted
from natter.llm.options import refused_option, without
from natter.llm.reader import AnswerReader
from natter.llm.retry import with_retries

log = structlog.get_logger()

_SECRET_NAME = re.compile(r"key|token|auth|secret|sig|code|cookie|password", re.IGNORECASE)
_STALE_SIGNATURE = re.compile(r"thought.signature|thinking`? block|encrypted.content|reasoning.details", re.IGNORECASE)


class Channel(Protocol):
    async def send(self, body: bytes, key: str, request: ModelRequest, reader: AnswerReader) -> None:
        """Gives the reader the answer, or raises `FailedAttempt` or an `AgentError`."""

    async def aclose(self) -> None: ...


class Provider:
    def __init__(self, api: Api, channel: Channel, section: str) -> None:
        self._api, self._channel = api, channel
        self.settings = settings = api.settings
        self.name = settings.model
        self.context_window = settings.context_window
        default_variable = "" if settings.api == "nats" else api.dialect.key_variable or api.key_variable
        variable = default_variable if settings.api_key_env is None else settings.api_key_env
        self._key = ApiKey(variable, settings.api_key_file, section)
        self._refused: frozenset[str] = frozenset()

    async def complete(self, request: ModelRequest) -> AssistantMessage:
        return await with_retries(self._attempt, request, self.settings)

    async def aclose(self) -> None:
        await self._channel.aclose()

    async def _attempt(self, request: ModelRequest) -> AssistantMessage:
        key = (request.get_api_key and await request.get_api_key(self.name)) or self._key.current()
        try:
            return await self._ask(request, key)
        except (FailedAttempt, AgentError) as failure:
            self._redact(failure, request, key)
            raise failure from None

    async def _ask(self, request: ModelRequest, key: str) -> AssistantMessage:
        refused, signed = self._refused, True
        while True:  # Each further round has an option or the signatures left out, so there are only a few.
            options = without(self._api.options(request), refused)
            try:
                answer = await self._send(request, options, key)
            except ModelRejected as refusal:
                if signed and _STALE_SIGNATURE.search(refusal.message):
                    signed, request = False, _unsigned(request)
                elif option := refused_option(options, refusal.message):
                    refused |= {option}
                else:
                    raise
            else:
                # Only success proves the cause: an error may merely have quoted a sender's words.
                for option in refused - self._refused:
                    self._refused |= {option}
                    log.warning("llm_option_refused", model=self.name, option=option)
                return answer

    async def _send(self, request: ModelRequest, options: dict[str, Any], key: str) -> AssistantMessage:
        body = self._api.body(request, options)
        if request.edit_payload:
            body = encode(await request.edit_payload(parse_json(body)))
        reader = self._api.reader(request, self.settings, self._api.author)
        await self._channel.send(body, key, request, reader)
        return reader.finish()

    def _redact(self, failure: FailedAttempt | AgentError, request: ModelRequest, key: str) -> None:
        settings = self.settings
        in_url = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(settings.base_url or "").query))
        sent = {**in_url, **settings.query, **settings.headers, **(request.headers or {})}
        secrets = [key, *(value.removeprefix("Bearer ") for name, value in sent.items() if _SECRET_NAME.search(name))]
        secrets += [urllib.parse.quote_plus(secret) for secret in secrets]
        for error in (failure, failure.verdict if isinstance(failure, FailedAttempt) else None):
            if error:
                error.message = redacted(error.message, secrets)
                error.args = (error.message,)


def _unsigned(request: ModelRequest) -> ModelRequest:
    """The history as if another model had written it, for when signatures have gone stale, as under a new account."""
    messages = [
        msgspec.structs.replace(message, api="", replay=None) if isinstance(message, AssistantMessage) else message
        for message in request.messages
    ]
    return dataclasses.replace(request, messages=messages, memo={})
