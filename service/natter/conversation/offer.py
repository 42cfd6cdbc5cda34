"""The system prompt and the tools that a session's model is offered."""

import functools

from natter.agent.tool import LIST_TOOLS, Tool
from natter.conversation.setup import Setup
from natter.session.branch import Branch
from natter.tools.catalogue import LOAD_SKILL


def system_prompt(setup: Setup, branch: Branch) -> str:
    base = setup.agent.system_prompt
    return setup.resources.extend_prompt(base) if setup.resources and branch.active_tools != [] else base


def offered_tools(setup: Setup, branch: Branch) -> tuple[Tool, ...]:
    tools = setup.toolbox.tools
    if branch.active_tools == []:
        return ()
    if setup.tools.discovery == "lazy" and not branch.tools_listed:
        return _subset(tools, frozenset())
    return tools if branch.active_tools is None else _subset(tools, frozenset(branch.active_tools))


@functools.lru_cache(maxsize=64)  # providers encode a tuple of tools once, and know it by its identity
def _subset(tools: tuple[Tool, ...], names: frozenset[str]) -> tuple[Tool, ...]:
    return tuple(tool for tool in tools if tool.name in names or tool.name in (LIST_TOOLS, LOAD_SKILL))
