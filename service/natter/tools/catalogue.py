"""The one list of tools that all sessions share, each under a name that providers accept."""

import asyncio
import collections
import dataclasses
import fnmatch
import hashlib
import importlib.util
import re
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import structlog
from msgspec.structs import replace

from natter.agent.errors import ConfigError, missing_extra
from natter.agent.tool import LIST_TOOLS, SEARCH_TOOLS, Match, Tool, Toolbox, ToolContext, ToolResult
from natter.tools.python import as_tool
from natter.tools.schema import ArgumentSchema
from natter.tools.settings import ToolSettings
from natter.tools.source import RemoteTool, ToolList, ToolSource

if TYPE_CHECKING:
    from natter.tools.ranking import Ranker

log = structlog.get_logger()

_MAX_LENGTH = 64
_REFUSED = re.compile(r"[^A-Za-z0-9_-]")
LOAD_SKILL = "loadSkill"
_WAIT_S = 3  # a slower source goes on in the background
_SUMMARY_CHARS = 200


class Candidate(NamedTuple):
    """`origin` is the name of the tool's source, or empty for a tool of this process."""

    origin: str
    tool: Tool

    def own(self) -> str:
        return self.tool.name

    def cleaned(self) -> str:
        return _REFUSED.sub("_", self.tool.name)

    def qualified(self) -> str:
        return _REFUSED.sub("_", f"{self.origin}_{self.tool.name}") if self.origin else self.cleaned()


def assign_names(candidates: Sequence[Candidate], reserved: Iterable[str]) -> list[str]:
    """A name for each candidate.

    When two sources want one name, neither gets it. A call under a qualified name therefore never reaches
    the wrong server, not even on a replica that has not yet heard from one of the two.
    """
    names: dict[int, str] = {}
    taken = set(reserved)

    def grant(wish: Callable[[Candidate], str]) -> None:
        wishes = {index: wish(candidate) for index, candidate in enumerate(candidates) if index not in names}
        rivals = collections.Counter(wishes.values())
        for index, name in wishes.items():
            if rivals[name] == 1 and name not in taken and 0 < len(name) <= _MAX_LENGTH and not _REFUSED.search(name):
                names[index] = name
                taken.add(name)

    grant(lambda candidate: "" if candidate.origin else candidate.own())
    for wish in (Candidate.own, Candidate.cleaned, Candidate.qualified):
        grant(wish)
    for index, candidate in enumerate(candidates):
        if index not in names:
            names[index] = _with_digest(candidate, taken)
            taken.add(names[index])
    return [names[index] for index in range(len(candidates))]


def _with_digest(candidate: Candidate, taken: set[str]) -> str:
    digest = hashlib.sha256(ascii((candidate.origin, candidate.own())).encode())
    while (name := f"{candidate.qualified()[: _MAX_LENGTH - 9]}_{digest.hexdigest()[:8]}") in taken:
        digest.update(b"again")
    return name


def _load_ranker(embed: str | None) -> "Ranker":
    if not all(map(importlib.util.find_spec, ["tantivy", "numpy"])):
        raise missing_extra('tools.discovery: "search" needs tantivy and numpy', "search")
    from natter.tools.ranking import Ranker

    return Ranker(embed)


class Workspace(Protocol):
    """Tools that keep files for each sender."""

    @property
    def tools(self) -> Sequence[Tool]: ...

    async def erase(self, sender_id: str) -> None: ...


class Catalogue:
    """A `Toolbox` of fixed tools and those of sources, under the operator's rules."""

    def __init__(
        self,
        settings: ToolSettings,
        tools: Iterable[Tool] = (),
        sources: Sequence[ToolSource] = (),
        *,
        list_tools: bool = True,
        workspace: Workspace | None = None,
    ) -> None:
        names = [source.name for source in sources]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"mcp.name: two servers are named {twice[0]!r}")
        self.tools: tuple[Tool, ...] = ()
        self._settings = settings
        self.workspace = workspace
        self._fixed = list(dict.fromkeys([*map(as_tool, tools), *(workspace.tools if workspace else ())]))
        self._for_skills: tuple[Tool, ...] = ()
        self.sources = sources
        self._lists = [ToolList(source, self._rebuild) for source in sources]
        self._offered: dict[tuple[Tool, str], Tool] = {}
        self._reserved = [LIST_TOOLS, LOAD_SKILL]
        may_list = list_tools and not _matches(settings.deny, LIST_TOOLS)
        if settings.discovery == "lazy" and list_tools and not may_list:
            raise ConfigError(f'tools.deny: {LIST_TOOLS} is needed with tools.discovery = "lazy"')
        self._built_in = (self._list_tools(),) if may_list else ()
        self._ranker: Ranker | None = None
        if settings.discovery == "search":
            self._ranker = _load_ranker(settings.embed)
            self._reserved.append(SEARCH_TOOLS)
            self._built_in = () if _matches(settings.deny, SEARCH_TOOLS) else (self._search_tools(),)
        self._rebuild()

    @property
    def problems(self) -> dict[str, str]:
        """Why a source's tools could not be listed last time, by its name."""
        return {listed.source.name: listed.problem for listed in self._lists if listed.problem}

    async def start(self, others: Iterable[Tool] = ()) -> None:
        """Tries each source once, then keeps its tools up to date in the background.

        `others` are not in the catalogue, but may be what a rule for approvals is meant for.
        """
        for listed in self._lists:
            listed.follow()
        await self.refresh()
        tools = [*self.tools, *others]
        if self._settings.approval and not self.problems and not any(tool.needs_approval for tool in tools):
            log.warning("approval_matches_no_tool", patterns=self._settings.approval)
        if self._settings.operator_approval and not (self.problems or any(tool.needs_operator for tool in tools)):
            log.warning("approval_matches_no_tool", patterns=self._settings.operator_approval)

    async def refresh(self) -> None:
        """Lists every source again. One that is down keeps the tools it had."""
        if self._lists:
            await asyncio.wait([listed.refresh() for listed in self._lists], timeout=_WAIT_S)

    def offer_skills(self, tool: Tool | None) -> bool:
        """Adds the tool that loads skills, or takes it away. False if the operator denies it."""
        allowed = not _matches(self._settings.deny, LOAD_SKILL)
        self._for_skills = (tool,) if tool and allowed else ()
        self._rebuild()
        return allowed

    async def rank(self, text: str, among: Container[str]) -> list[Match]:
        """The tools that fit the text best, of those named in `among`."""
        return await self._ranker.rank(self.tools, text, among, self._settings.search_results) if self._ranker else []

    async def aclose(self) -> None:
        if self._ranker:
            self._ranker.close()
        await asyncio.gather(*[listed.aclose() for listed in self._lists])

    def _rebuild(self) -> None:
        allow, deny = self._settings.allow, self._settings.deny
        candidates = [Candidate("", tool) for tool in self._fixed]
        candidates += [Candidate(listed.source.name, tool) for listed in self._lists for tool in listed.tools]
        names = assign_names(candidates, self._reserved)
        self._offered = {
            (candidate.tool, name): self._offered.get((candidate.tool, name)) or self._configure(candidate, name)
            for candidate, name in zip(candidates, names, strict=True)
            if _matches(allow, name, candidate.own()) and not _matches(deny, *_aliases(candidate, name))
        }
        tools = (*self._offered.values(), *self._built_in) if self._offered or self._lists else ()
        tools += self._for_skills
        if tools != self.tools:  # an unchanged list keeps its identity, which is how its users know it
            self.tools = tools

    def _configure(self, candidate: Candidate, name: str) -> Tool:
        settings, tool = self._settings, candidate.tool
        tool = dataclasses.replace(
            with_approval_rules(tool, settings, *_aliases(candidate, name)),
            name=name,
            server=candidate.origin,
            read_only=tool.read_only or _matches(settings.read_only, name, tool.name),
            idempotent=tool.idempotent or _matches(settings.idempotent, name, tool.name),
            parallel=tool.parallel or _matches(settings.parallel, name, tool.name),
        )
        if isinstance(tool, RemoteTool) and tool.repeatable:
            return dataclasses.replace(tool, execute=tool.execute_repeatable)
        return tool

    def _list_tools(self) -> Tool:
        description = "Lists the tools that are available now, and makes them ready to call."
        schema = ArgumentSchema({})
        return Tool(
            LIST_TOOLS, description, schema.schema, self._describe, schema.prepare, "List tools", read_only=True
        )

    async def _describe(self, _: dict[str, Any], context: ToolContext) -> ToolResult:
        await self.refresh()
        active = context.active_tools
        tools = [tool for tool in self._offered.values() if active is None or tool.name in active]
        lines = [f"- {tool.name}: {summary(tool)}" for tool in tools] or ["No tools are available."]
        return self._listing(lines, tools)

    def _search_tools(self) -> Tool:
        description = (
            "Finds further tools, and makes them ready to call. There are many more than you have now, "
            "so search before you say that something cannot be done."
        )
        query = {"type": "string", "description": "Keywords for what the tool does, in English, or its name."}
        schema = ArgumentSchema({"properties": {"query": query}, "required": ["query"]})
        return Tool(
            SEARCH_TOOLS, description, schema.schema, self._search, schema.prepare, "Search tools", read_only=True
        )

    async def _search(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        active = context.active_tools
        among = {name for _, name in self._offered if active is None or name in active}
        query = arguments["query"].strip()
        named = [tool for tool in self.tools if tool.name == query and query in among]
        tools = named or [match.tool for match in await self.rank(query, among)]
        lines = [f"- {tool.name}: {summary(tool)}" for tool in tools] or ["No tool matches. Try other words."]
        return replace(self._listing(lines, tools), activate_tools=[tool.name for tool in tools])

    def _listing(self, lines: list[str], tools: list[Tool]) -> ToolResult:
        lines += [f"The tool server {name} cannot be reached at the moment." for name in self.problems]
        return ToolResult.text("\n".join(lines), details={"tools": [tool.name for tool in tools]})


def with_approval_rules(tool: Tool, settings: ToolSettings, *aliases: str) -> Tool:
    needs_operator = tool.needs_operator or _matches(settings.operator_approval, tool.name, *aliases)
    needs_approval = tool.needs_approval or needs_operator or _matches(settings.approval, tool.name, *aliases)
    return dataclasses.replace(tool, needs_approval=needs_approval, needs_operator=needs_operator)


async def erase_files(toolbox: Toolbox, sender_id: str) -> None:
    """Erases the sender's workspace, if there is one."""
    workspace: Workspace | None = getattr(toolbox, "workspace", None)  # a `Catalogue`, or what wraps one
    if workspace:
        await workspace.erase(sender_id)


def summary(tool: Tool) -> str:
    """The start of the description, on one line."""
    return " ".join(tool.description.strip().partition("\n\n")[0].split())[:_SUMMARY_CHARS]


def _aliases(candidate: Candidate, name: str) -> set[str]:
    """Every name that a tool has or could get, so that a restriction holds whichever other servers are up."""
    return {name, candidate.own(), candidate.cleaned(), candidate.qualified()}


def _matches(patterns: Iterable[str], *names: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns for name in names)
