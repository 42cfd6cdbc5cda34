"""Makes models from settings."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import msgspec

from natter.agent.errors import ConfigError
from natter.agent.model import DEFAULT_MODEL, Model
from natter.llm.anthropic import Messages
from natter.llm.api import Api
from natter.llm.chat_completions import ChatCompletions
from natter.llm.fallback import CircuitBreaker, WithFallbacks
from natter.llm.http import HttpChannel
from natter.llm.provider import Channel, Endpoint, Provider
from natter.llm.responses.request import Responses, for_responses
from natter.llm.settings import WRITTEN_FOR_RESPONSES, ModelSettings

if TYPE_CHECKING:
    from natter.bus.connection import Connection
    from natter.bus.links import Links


class ChatModel(Provider):
    """A model over HTTP. `settings` are the keys of `[llm]`, such as `base_url`, `api` and `api_key_env`."""

    def __init__(self, model: str, **settings: Any) -> None:
        try:
            checked = msgspec.convert({"model": model, **settings}, ModelSettings, from_attributes=True)
        except msgspec.ValidationError as error:
            raise ConfigError(f"ChatModel: {error}") from None
        if checked.fallback:
            raise ConfigError("ChatModel: `fallback` names models of a configuration, and there is none here")
        super().__init__(*_parts(checked, None, "ChatModel"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def build_models(
    default: ModelSettings,
    named: Mapping[str, ModelSettings],
    connection: "Connection | None",
    wrap: Callable[[Model], Model] = lambda model: model,
    slots: int = sys.maxsize,
    watch: Callable[[list[CircuitBreaker]], None] = lambda breakers: None,
    links: "Links | None" = None,
) -> dict[str, Model]:
    """`[llm]` as "default", and each `[models.<name>]`. `wrap` gets each provider, before fallbacks are added.

    Each model takes `slots` calls at a time. `watch` gets the breakers that count them.
    """
    if DEFAULT_MODEL in named:
        raise ConfigError(f'models.{DEFAULT_MODEL}: "{DEFAULT_MODEL}" is the name of [llm]; choose another')
    settings = {DEFAULT_MODEL: default, **named}
    for name, each in settings.items():
        if unknown := [other for other in each.fallback if other not in settings or other == name]:
            raise ConfigError(f"{_section(name)}.fallback: no other model is named {unknown[0]!r}")
    single = {
        name: CircuitBreaker(wrap(Provider(*_parts(each, connection, _section(name), links))), slots)
        for name, each in settings.items()
    }
    watch(list(single.values()))
    return {
        name: WithFallbacks(single[name], [single[other] for other in each.fallback]) if each.fallback else single[name]
        for name, each in settings.items()
    }


def _section(name: str) -> str:
    return "llm" if name == DEFAULT_MODEL else f"models.{name}"


def _parts(
    settings: ModelSettings, connection: "Connection | None", section: str, links: "Links | None" = None
) -> tuple[Api, Channel, str, Callable[[], Endpoint] | None]:
    if not settings.model.strip():
        raise ConfigError(f"{section}.model: name the model to use")
    # The default URL is the API's own, which must not get another provider's key and conversations.
    owner = "anthropic" if settings.api == "anthropic" else "openai"
    if not settings.base_url and settings.api != "nats" and settings.provider not in (None, "other", owner):
        raise ConfigError(f'{section}.base_url: required with provider = "{settings.provider}"')
    if settings.api == "responses":
        endpoint = _responses(settings, section)
        return endpoint.api, endpoint.channel, section, None
    api = Messages(settings) if settings.api == "anthropic" else ChatCompletions(settings)
    if settings.api != "nats":
        may_move = settings.api == "openai" and WRITTEN_FOR_RESPONSES.isdisjoint(settings.body)
        responses = functools.partial(_responses, settings, section) if may_move else None
        return api, HttpChannel(api, section), section, responses
    if connection is None:
        raise ConfigError(f'{section}.api: "nats" needs a NATS connection')
    from natter.llm.nats import NatsChannel  # so that the library runs without loading nats-py

    return api, NatsChannel(settings, connection, links), section, None


def _responses(settings: ModelSettings, section: str) -> Endpoint:
    api = Responses(for_responses(settings))
    return Endpoint(api, HttpChannel(api, section))
