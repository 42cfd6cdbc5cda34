"""What sets the known providers apart. A setting overrides each of these defaults."""

import urllib.parse
from dataclasses import dataclass

from natter.llm.schemas import SchemaForm
from natter.llm.settings import ModelSettings, ProviderName, ThinkingFormat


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
