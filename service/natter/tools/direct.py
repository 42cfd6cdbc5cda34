"""Calls a tool outside an agent's loop: for a tool server, or by hand."""

import asyncio
from typing import Any

from natter.agent.errors import ToolError
from natter.agent.text import describe
from natter.agent.tool import Tool, ToolContext, ToolResult


async def call_directly(tool: Tool, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
    """Checks and runs the call within the tool's timeout. Any failure becomes an error result."""
    try:
        async with asyncio.timeout(tool.timeout_s) as deadline:
            return await tool.execute(await tool.prepare(arguments), context)
    except ToolError as error:
        return ToolResult.error(str(error))
    except Exception as error:
        if not deadline.expired():
            return ToolResult.error(describe(error))
        outcome = "" if tool.repeatable else ": outcome unknown"
        return ToolResult.error(f"The tool timed out after {tool.timeout_s:g} s{outcome}.")
