"""The shop's rule for large orders, as a hook."""

from natter.agent.hooks import Ask, RunInfo
from natter.agent.messages import ToolCall

CASE = 12


def before_tool(run: RunInfo, call: ToolCall) -> Ask | None:
    """The arguments have been checked against the tool's schema by now."""
    if call.name == "reserve" and call.arguments.get("bottles", 1) > CASE:
        return Ask(f"The shop confirms orders of more than {CASE} bottles.", operator=True)
    return None
