"""Token counts under each of their names, and what they cost."""

from typing import Any

from natter.agent.messages import Usage
from natter.llm.settings import Prices

_MAX_COUNT = 1 << 40


def read_usage(reported: dict[str, Any], prices: Prices | None) -> Usage:
    """What cannot be read counts as zero. Without prices, the cost is the provider's own figure, if it gives one."""
    if not reported:
        return Usage()
    details = reported.get("prompt_tokens_details") or reported.get("input_tokens_details")
    fields = reported | details if isinstance(details, dict) else reported
    read = _count(fields, "cached_tokens", "cache_read_input_tokens", "prompt_cache_hit_tokens", "cache_read_tokens")
    written = _count(fields, "cache_write_tokens", "cache_creation_input_tokens")
    # Anthropic alone leaves the cache out of its input count.
    uncounted = _count(reported, "cache_read_input_tokens") + _count(reported, "cache_creation_input_tokens")
    prompt = _count(reported, "prompt_tokens") or _count(reported, "input_tokens", "inputTokens") + uncounted
    output = _count(reported, "completion_tokens", "output_tokens", "outputTokens")
    if prompt:  # xAI and Gemini bill reasoning as output, but count it only in the total.
        output = max(output, _count(reported, "total_tokens") - prompt)
    if prices is None:
        return Usage(prompt, output, read, written, _number(reported.get("cost")))
    cost = (
        max(0, prompt - read - written) * prices.input
        + output * prices.output
        + read * (prices.input if prices.cache_read is None else prices.cache_read)
        + written * (prices.input if prices.cache_write is None else prices.cache_write)
    )
    return Usage(prompt, output, read, written, cost / 1e6)


def _count(fields: dict[str, Any], *names: str) -> int:
    for name in names:
        if (value := fields.get(name)) and (count := int(_number(value))):
            return count
    return 0


def _number(value: Any) -> float:
    if isinstance(value, str) and value.isdecimal():
        value = float(value)
    return float(value) if type(value) in (int, float) and 0 < value < _MAX_COUNT else 0.0
