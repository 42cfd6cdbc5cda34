"""What an MCP server offers besides tools: its instructions, its resources and its prompts."""

import asyncio
import contextlib
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from natter.agent.errors import AgentError, BusError, ErrorCode, NatterError
from natter.agent.messages import Content, Text, UserMessage
from natter.agent.text import cut, parse_json, well_formed
from natter.agent.tool import Tool, ToolContext, ToolResult
from natter.mcp import wire
from natter.mcp.results import read_result
from natter.mcp.wire import RpcClient, RpcError, as_object
from natter.protocol.subjects import SessionId
from natter.tools.schema import ArgumentSchema

MAX_INSTRUCTION_CHARS = 8000
MAX_PROMPTS = 500
MAX_PROMPT_CHARS = 200_000
_MAX_PAGES = 20
_TIMEOUT_S = 10
_DISCOVER_WAIT_S = 0.5  # a server need not answer at all, and its tools must not wait for that
_LISTS_WAIT_S = 2  # once it has answered, so that the first message finds its instructions and prompts
_COMMAND = re.compile(r"/(\S+)\s*")

Complete = Callable[[str, dict[str, Any], ToolContext, bool, Callable[[Any], ToolResult]], Awaitable[ToolResult]]


class PromptArgument(Struct, frozen=True):
    name: str
    required: bool | None = None


class Prompt(Struct, frozen=True):
    name: str
    title: str | None = None
    description: str | None = None
    arguments: list[PromptArgument] | None = None

    @property
    def hint(self) -> str:
        return " ".join([f"<{one.name}>" if one.required else f"[{one.name}]" for one in self.arguments or ()])


class Offer(Struct, frozen=True):
    instructions: str = ""
    has_resources: bool = False
    prompts: Sequence[Prompt] = ()


class Offers:
    """One server's. `current` is the last that it told of, and `kinds` are those that the operator allows."""

    def __init__(self, name: str, rpc: RpcClient, kinds: Sequence[str], complete: Complete, timeout_s: float) -> None:
        self.name, self.current = name, Offer()
        self._rpc, self._kinds, self._complete = rpc, kinds, complete
        self._refreshing: asyncio.Task[None] | None = None
        self._is_slow = self._has_answered = self._is_stale = False
        cursor = {"cursor": {"type": "string", "description": "From the page before"}}
        listing = f"Lists the resources of {name}, such as files and records, and templates for their URIs."
        self._tools = [
            _tool(f"{name}_list_resources", listing, {"properties": cursor}, self._list, timeout_s),
            _tool(
                f"{name}_read_resource",
                f"Reads a resource of {name}.",
                {"properties": {"uri": {"type": "string"}}, "required": ["uri"]},
                self._read,
                timeout_s,
            ),
        ]

    @property
    def tools(self) -> list[Tool]:
        return self._tools if self.current.has_resources else []

    async def refresh(self, changed: Callable[[], None]) -> None:
        """Returns soon. What a slow server says later is told by `changed`."""
        if self._refreshing and not self._refreshing.done():
            self._is_stale = True
        elif self._kinds:
            self._is_stale, self._refreshing = False, asyncio.create_task(self._refresh(changed))
            if not self._is_slow:
                await asyncio.wait([self._refreshing], timeout=_DISCOVER_WAIT_S)
                await asyncio.wait([self._refreshing], timeout=_LISTS_WAIT_S if self._has_answered else 0)
                self._is_slow = not self._refreshing.done()

    async def aclose(self) -> None:
        if self._refreshing:
            self._refreshing.cancel()
            await asyncio.wait([self._refreshing])

    async def get_prompt(self, name: str, arguments: dict[str, str], session: SessionId) -> list[Content]:
        """Raises the `AgentError` that refuses the message."""
        meta = {wire.SENDER_ID: session.sender_id, wire.THREAD_ID: session.thread_id}
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                result = await self._request("prompts/get", {"name": name, "arguments": arguments}, meta)
        except RpcError as error:
            code: ErrorCode = "busy" if error.code == wire.INTERNAL_ERROR else "invalid_message"
            raise AgentError(code, f"{self.name} did not give the prompt {name}: {error}") from None
        except (BusError, TimeoutError, msgspec.DecodeError):
            raise AgentError("busy", f"{self.name} cannot be reached for the prompt {name}") from None
        if result.get("resultType") == "input_required":
            raise AgentError("invalid_message", f"the prompt {name} asks for more than its arguments")
        if not (messages := _objects(result.get("messages"))):
            raise AgentError("invalid_message", f"the prompt {name} is empty")
        blocks: list[Any] = []
        for message in messages:
            if any(one.get("role") == "assistant" for one in messages):  # an example of a dialogue
                blocks.append({"type": "text", "text": f"[{message.get('role')}]"})
            blocks.append(message.get("content"))
        content = list(read_result({"content": blocks}).content)
        if sum(len(part.text) for part in content if isinstance(part, Text)) > MAX_PROMPT_CHARS:
            raise AgentError("too_large", f"the prompt {name} has more than {MAX_PROMPT_CHARS} characters")
        return content

    async def _refresh(self, changed: Callable[[], None]) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                offer = await self._fetch()
        except (NatterError, TimeoutError, msgspec.DecodeError):
            return  # it has only tools, or is down, which their listing reports
        old, self.current = self.current, offer
        if self._is_stale or (self._is_slow and old.has_resources != offer.has_resources):
            changed()

    async def _fetch(self) -> Offer:
        hello = self._rpc.hello or await self._request("server/discover", {})
        self._has_answered = True
        has = {kind for kind in as_object(hello.get("capabilities")) if kind in self._kinds}
        instructions = hello.get("instructions") if "instructions" in self._kinds else ""
        return Offer(
            well_formed(cut(instructions.strip(), MAX_INSTRUCTION_CHARS)) if isinstance(instructions, str) else "",
            # SDKs declare resources for every server, and two tools that find nothing would cost on every turn.
            "resources" in has and await self._has_resources(),
            await self._prompts() if "prompts" in has else (),
        )

    async def _has_resources(self) -> bool:
        if _objects((await self._page("resources/list", {})).get("resources")):
            return True
        return bool(_objects((await self._page("resources/templates/list", {})).get("resourceTemplates")))

    async def _page(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Empty if the server refuses, since some declare more than they have."""
        try:
            return await self._request(method, params)
        except RpcError as error:
            if error.code == wire.INTERNAL_ERROR:
                raise
            return {}

    async def _prompts(self) -> list[Prompt]:
        prompts: dict[str, Prompt] = {}
        params: dict[str, Any] = {}
        for _ in range(_MAX_PAGES):
            page = await self._page("prompts/list", params)
            for listed in _objects(page.get("prompts")):
                with contextlib.suppress(msgspec.ValidationError):
                    prompt = msgspec.convert(listed, Prompt)
                    prompts[prompt.name] = prompt
            if page.get("nextCursor") in (None, params.get("cursor")):
                break
            params = {"cursor": page["nextCursor"]}
        return list(prompts.values())[:MAX_PROMPTS]

    async def _request(self, method: str, params: dict[str, Any], meta: dict[str, Any] | None = None) -> dict[str, Any]:
        return as_object(parse_json(await self._rpc.request(method, params, meta)))

    async def _list(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        params = {"cursor": cursor} if (cursor := arguments.get("cursor")) else {}
        pages = [await self._complete("resources/list", params, context, True, _listing)]
        if not params:
            pages.append(await self._complete("resources/templates/list", {}, context, True, _listing))
        if not (content := [part for page in pages if not page.is_error for part in page.content]):
            return pages[0] if pages[0].is_error else ToolResult.text("There are no resources.")
        return ToolResult(content)

    async def _read(self, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        return await self._complete("resources/read", {"uri": arguments["uri"]}, context, True, _contents)


class ServerTexts:
    """The instructions and prompts of all servers. `taken` gives the names of the operator's own templates."""

    def __init__(self, servers: Sequence[Offers], taken: Callable[[], Iterable[str]]) -> None:
        self._servers, self._taken = servers, taken
        self._extended: dict[str, tuple[tuple[Tool, ...], list[str], str]] = {}

    def with_instructions(self, system_prompt: str, tools: tuple[Tool, ...]) -> str:
        if not any(texts := [server.current.instructions for server in self._servers]):
            return system_prompt
        known = self._extended.get(system_prompt)
        if not known or known[0] is not tools or known[1] != texts:
            used = {tool.server for tool in tools}
            blocks = [
                f'<instructions of_tool_server="{server.name}">\n{text}\n</instructions>'
                for server, text in zip(self._servers, texts, strict=True)
                if text and server.name in used
            ]
            if len(self._extended) > 100:  # one for each agent, until a reload changes its skills
                self._extended.clear()
            known = self._extended[system_prompt] = tools, texts, "\n\n".join(filter(None, [system_prompt, *blocks]))
        return known[2]

    def describe_prompts(self) -> list[tuple[str, str, str]]:
        shortest = {id(prompt): (name, prompt) for name, (_, prompt) in self._by_name().items()}
        return [(name, cut(one.description or one.title or "", 500), one.hint) for name, one in shortest.values()]

    def names_prompt(self, message: object) -> bool:
        return self._find(message) is not None

    async def expand(self, message: UserMessage, session: SessionId) -> UserMessage:
        from natter.resources.templates import named_arguments  # which brings a YAML parser

        if not (found := self._find(message)):
            return message
        server, prompt, command, text = found
        wanted = prompt.arguments or []
        arguments, rest = named_arguments(text, [one.name for one in wanted])
        if missing := [one.name for one in wanted if one.required and one.name not in arguments]:
            raise AgentError("invalid_message", f"/{command} needs {missing[0]}; write /{command} {prompt.hint}")
        content = await server.get_prompt(prompt.name, arguments, session)
        return UserMessage([*content, *([Text(rest)] if rest else []), *message.content[1:]])

    def _find(self, message: object) -> tuple[Offers, Prompt, str, str] | None:
        match message:
            case UserMessage(content=[Text(text=text), *_]) if command := _COMMAND.match(text):
                if found := self._by_name().get(command[1].casefold()):
                    return *found, command[1], text[command.end() :]
        return None

    def _by_name(self) -> dict[str, tuple[Offers, Prompt]]:
        """Each prompt as `server:name`, and then as `name` if nothing else is called so."""
        named = [(_word(one.name), server, one) for server in self._servers for one in server.current.prompts]
        uses = Counter([*self._taken(), *[name for name, _, _ in named]])
        qualified = {f"{_word(server.name)}:{name}": (server, one) for name, server, one in named}
        short = {name: (server, one) for name, server, one in named if uses[name] == 1 and ":" not in name}
        return qualified | short


def _word(name: str) -> str:
    return "-".join(name.casefold().split())


def _tool(name: str, description: str, parameters: dict[str, Any], execute: Any, timeout_s: float) -> Tool:
    schema = ArgumentSchema(parameters, name)
    return Tool(name, description, schema.schema, execute, schema.prepare, read_only=True, timeout_s=timeout_s)


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _listing(result: Any) -> ToolResult:
    page, lines = as_object(result), []
    if page.get("isError"):  # the bridge's word of an outage
        return read_result(page)
    for one in _objects(page.get("resources")) + _objects(page.get("resourceTemplates")):
        about = [cut(str(one[key]), 300) for key in ("name", "mimeType", "description") if one.get(key)]
        address = one.get("uri") or f"{one.get('uriTemplate')} (a template)"
        lines.append(f"- {address}: {', '.join(about)}\n")
    if (cursor := page.get("nextCursor")) and "resources" in page:
        lines.insert(0, f"There are more after these, with the cursor {cursor}\n")  # first, as the end may be cut
    return ToolResult([Text("".join(lines))] if lines else [])


def _contents(result: Any) -> ToolResult:
    if "contents" not in as_object(result):  # the bridge has cut it to fit, or tells of an outage
        return read_result(result)
    return read_result(wire.as_tool_result(result))
