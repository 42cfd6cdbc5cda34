"""The `[llm]` section and each `[models.<name>]`, and the defaults that each known provider has for them."""

import urllib.parse
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from natter.agent.model import ThinkingLevel
from natter.agent.settings import Count, Name, Seconds, Section, Subject, masked_repr
from natter.llm.schemas import SchemaForm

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
    context_window: Count | None = None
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
    reads_pdf: bool | None = None
    structured_output: Literal["auto", "native", "tool"] = "auto"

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


@dataclass(frozen=True)
class Dialect:
    name: ProviderName
    domains: tuple[str, ...] = ()
    key_variable: str | None = None
    key_header: str | None = None
    max_tokens_field: str = "max_tokens"
    thinking_format: ThinkingFormat = "effort"
    send_reasoning: bool | None = None
    """None sends back, on tool turns, what came as `reasoning_content`."""
    asks_for_usage: bool = True
    short_call_ids: bool = False
    signs_calls: bool = False
    reasoning_field: str = "reasoning_content"
    """Where it reads the reasoning of an earlier answer."""
    schema_form: SchemaForm = "full"
    max_tools: int | None = None
    """In a chat completion."""


_AZURE = ("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com")
_DIALECTS = (
    Dialect("openai", ("openai.com",), max_tokens_field="max_completion_tokens", send_reasoning=False, max_tools=128),
    Dialect(
        "azure", _AZURE, "AZURE_OPENAI_API_KEY", "api-key", max_tokens_field="max_completion_tokens", max_tools=128
    ),
    Dialect("anthropic", ("anthropic.com",), "ANTHROPIC_API_KEY"),
    Dialect("openrouter", ("openrouter.ai",), "OPENROUTER_API_KEY", thinking_format="openrouter"),
    Dialect(
        "gemini",
        ("generativelanguage.googleapis.com",),
        "GEMINI_API_KEY",
        signs_calls=True,
        schema_form="plain",
        max_tools=512,
    ),
    Dialect("deepseek", ("deepseek.com",), "DEEPSEEK_API_KEY", thinking_format="switch", send_reasoning=True),
    Dialect("groq", ("groq.com",), "GROQ_API_KEY", send_reasoning=False, max_tools=128),
    Dialect(
        "mistral", ("mistral.ai",), "MISTRAL_API_KEY", send_reasoning=False, asks_for_usage=False, short_call_ids=True
    ),
    Dialect("ollama", key_variable="OLLAMA_API_KEY", reasoning_field="reasoning", schema_form="plain"),
    Dialect("llama.cpp", key_variable="LLAMA_API_KEY", thinking_format="template", schema_form="grammar"),
    Dialect("vllm", key_variable="VLLM_API_KEY", thinking_format="template", reasoning_field="reasoning"),
    Dialect("lmstudio", key_variable="LM_API_TOKEN", schema_form="grammar"),
    Dialect("other"),
)


def base_url_of(settings: ModelSettings) -> str:
    default = "https://api.anthropic.com" if settings.api == "anthropic" else "https://api.openai.com"
    return settings.base_url or default


def dialect_of(settings: ModelSettings) -> Dialect:
    """The one that `provider` names, or else the one that the host belongs to."""
    host = "" if settings.api == "nats" else urllib.parse.urlsplit(base_url_of(settings)).hostname
    for dialect in _DIALECTS:
        by_host = any(f".{host}".endswith(f".{domain}") for domain in dialect.domains)
        if dialect.name == settings.provider or (by_host and not settings.provider):
            return dialect
    return _DIALECTS[-1]


def reads_pdf(settings: ModelSettings) -> bool:
    """Servers that only imitate an API seldom take its PDFs, and text does for all."""
    known = ("anthropic",) if settings.api == "anthropic" else ("openai", "azure", "openrouter")
    return dialect_of(settings).name in known if settings.reads_pdf is None else settings.reads_pdf
