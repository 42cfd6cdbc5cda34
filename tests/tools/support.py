from natter.agent.messages import text_of
from natter.agent.tool import ToolContext


def context(progress=None, **fields):
    def record(message="", *, progress=None, total=None, _seen=progress):
        if _seen is not None:
            _seen.append((message, progress, total))

    return ToolContext("ann", "call-1", "key-1", record, **fields)


async def run(tool, arguments=None, **fields):
    """One call, as the loop makes it."""
    return await tool.execute(await tool.prepare(arguments or {}), context(**fields))


async def says(tool, arguments=None, **fields):
    return text_of((await run(tool, arguments, **fields)).content)


def by_name(tools):
    return {tool.name: tool for tool in tools}
