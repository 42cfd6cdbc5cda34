"""A Python tool that keeps the interpreter busy."""

from natter import tool


@tool
def crunch(value: str) -> int:
    """Computes for about a second."""
    return sum(number * number for number in range(20_000_000))
