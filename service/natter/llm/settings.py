"""The `[llm]` section, and each `[models.<name>]`."""

import urllib.parse
from typing import Annotated, Any, Literal

from msgspec import Meta

from natter.agent.model import ThinkingLevel
from natter.agent.secrets import masked_repr
from natter.agent.settings import Count, Name, Seconds, Section, Subject

Price = Annotated[float, Meta(ge=0, le=1e9)]
HeaderName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]+\Z")]
HeaderValue = Annotated[str, Meta(pattern=r"\A[ -~]*\Z")]
ThinkingFormat = Literal["effort", "openrouter", "template", "switch", "adaptive", "budget", "none"]
ProviderName = Literal[
    "openai", "azure", "anthropic", "openrouter", "gemini", "deepseek", "groq", "mistral",
    "ollama", "llama.cpp", "vllm", "lmstudio", "other",
]  # fmt: skip

_WRITTEN = {"model", "messages", "system", "tools", "stream"}
WRITTEN_FOR_RESPONSES = {"input", "instructions", "previous_response_id", "conversation"}


class Prices(Section, frozen=True, kw_only=True):
    """For a million tokens. A cache price that is not set is the input price."""

    input: Price = 0.0
    output: Price = 0.0
    cache_read: Price | None = None
    cache_write: Price | None = None


class ModelSettings(Section, frozen=True, kw_only=True):
    """A key that is None has a default that depends on the API or the provider."""

    api: Literal["openai", "responses", "anthropic", "nats"] = "openai"
    base_url: str | None = None
    subject: Subject | None = None
    model: str = ""
    provider: ProviderName | None = None
    context_window: Count = 128_000
    prices: Prices | None = None
    fallback: tuple[Name, ...] = ()

    api_key_env: str | None = None
    api_key_file: Name | None = None
    api_key_header: HeaderName | None = None
    headers: dict[HeaderName, HeaderValue] = {}  # noqa: RUF012
    query: dict[str, str] = {}  # noqa: RUF012
    body: dict[str, Any] = {}  # noqa: RUF012

    stream: bool = True
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    thinking_level: ThinkingLevel | None = None
    thinking_format: ThinkingFormat | None = None
    send_reasoning: bool | None = None
    alternate_roles: bool = False
    prompt_caching: bool = True

    attempts: Annotated[int, Meta(ge=1, le=100)] = 4
    retry_wait_s: Seconds = 0.5
    max_retry_wait_s: Seconds = 60
    first_token_timeout_s: Seconds = 300
    silence_timeout_s: Seconds = 120
    timeout_s: Seconds = 1800
    max_answer_bytes: Count = 4 << 20

    def __post_init__(self) -> None:
        if self.api == "nats" and not self.subject:
            raise ValueError('`subject` is required with api = "nats"')
        if self.base_url:
            _check_url(self.base_url)
        written = _WRITTEN | WRITTEN_FOR_RESPONSES if self.api == "responses" else _WRITTEN
        if reserved := self.body.keys() & written:
            raise ValueError(f"`body` cannot set {min(reserved)!r}, which natter writes itself")
        unfit = ("effort", "openrouter", "template", "switch") if self.api == "anthropic" else ("adaptive", "budget")
        if self.thinking_format in unfit:
            raise ValueError(f'`thinking_format` cannot be "{self.thinking_format}" with api = "{self.api}"')

    def __repr__(self) -> str:
        return masked_repr(self, "headers", "query", "body", base_url=self.base_url and self.base_url.partition("?")[0])


def _check_url(base_url: str) -> None:
    # The URL is never quoted back, as it may hold a secret.
    try:
        url = urllib.parse.urlsplit(base_url)
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable or " " in base_url or not base_url.isprintable():
        raise ValueError("`base_url` must be a URL such as http://127.0.0.1:8080/v1")
    if url.username is not None:
        raise ValueError("`base_url` cannot hold a user or password: use `api_key_env` or `headers`")
