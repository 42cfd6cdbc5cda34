"""How tools come to be offered under `tools.discovery = "search"`: by fitting a message, or by a tool's result.

Tools come first in a provider's cached prefix. So the list only grows at its end, and only when it has to.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from natter.agent.messages import last_prompts, text_of
from natter.agent.tool import Tool
from natter.conversation.setup import Setup, findable_tools
from natter.session.entries import FOUND_TOOLS, Custom
from natter.session.session import Session
from natter.tools.catalogue import Candidate

_MAX_FOUND = 48


async def offer_fitting(setup: Setup, session: Session, memo: dict[object, Any]) -> None:
    """Once there are found tools, a message adds more only if its best match is new and on its topic."""
    branch = session.state.branch
    prompts, findable = last_prompts(branch.messages), findable_tools(setup, branch)
    asked = [branch.entry_ids[at] for at in prompts], findable
    if not (findable and setup.rank_tools) or memo.get(offer_fitting) == asked:
        return
    text = " ".join(text_of(branch.messages[at].content) for at in reversed(prompts))
    matches = await setup.rank_tools(text, findable)
    is_first = findable.keys().isdisjoint(branch.found_tools)
    if matches and (is_first or (matches[0].is_on_topic and matches[0].tool.name not in branch.found_tools)):
        _add(session, [match.tool.name for match in matches])
    memo[offer_fitting] = asked


def activate(setup: Setup, session: Session, by: Tool | None, names: Iterable[str]) -> None:
    """A server names its tools as it knows them, which after a clash is not what the model calls them."""
    findable = findable_tools(setup, session.state.branch)

    def offered_as(name: str) -> str:
        if not (by and by.server):
            return name
        sibling = Candidate(by.server, Tool(name, "", {}, by.execute, by.prepare))
        qualified = findable.get(sibling.qualified())
        return qualified.name if qualified and qualified.server == by.server else sibling.cleaned()

    _add(session, [name for name in map(offered_as, names) if name in findable])


def _add(session: Session, names: Sequence[str]) -> None:
    """Over the limit, those that were found first make room."""
    wanted, found = list(dict.fromkeys(names))[:_MAX_FOUND], session.state.branch.found_tools
    if new := [name for name in wanted if name not in found]:
        dropped = [name for name in found if name not in wanted][: max(0, len(found) + len(new) - _MAX_FOUND)]
        session.add(Custom, FOUND_TOOLS, [name for name in found if name not in dropped] + new)
