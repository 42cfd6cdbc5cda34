"""Learns which optional fields a server refuses, such as `temperature` on a reasoning model."""

import re
from typing import Any

import structlog

log = structlog.get_logger()

_UNSUPPORTED = re.compile(
    r"unsupported|not support|n't support|unknown|unrecognized|not permitted|not allowed|extra_forbidden|deprecated"
    r"|must be one of|invalid value|input should be|may only be",
    re.IGNORECASE,
)
_THINKING = ("reasoning_effort", "reasoning", "thinking", "chat_template_kwargs", "output_config")
_RENAMED = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


class RefusedOptions:
    def __init__(self, model: str) -> None:
        self._model = model
        self._refused: set[str] = set()

    def without(self, options: dict[str, Any]) -> dict[str, Any]:
        if not self._refused:
            return options
        renamed = {_RENAMED.get(k, k) if k in self._refused else k: value for k, value in options.items()}
        return {name: value for name, value in renamed.items() if _mark(name, value) not in self._refused}

    def learn(self, sent: dict[str, Any], complaint: str) -> bool:
        """Says whether the complaint is about one of the fields sent, which `without` then leaves out."""
        if not _UNSUPPORTED.search(complaint):
            return False
        named = [name for name in sent if re.search(rf"\b{name}\b", complaint)]
        if not named and re.search(r"\b(thinking|think|effort)\b", complaint):
            named = [name for name in reversed(sent) if name in _THINKING]
        if named and (mark := _mark(named[0], sent[named[0]])) not in self._refused:
            self._refused.add(mark)
            log.warning("llm_option_refused", model=self._model, option=mark)
        return bool(named)


def _mark(name: str, value: Any) -> str:
    # A model that refuses one thinking level may take the others.
    return f"{name}={value}" if name in _THINKING else name
