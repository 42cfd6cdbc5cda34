"""Finds out which optional fields a server refuses, such as `temperature` on a reasoning model."""

import re
from typing import Any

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
