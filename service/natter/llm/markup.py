"""Tool calls that a model wrote as text, as when a server has no parser for its format."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from natter.agent.text import cut, parse_json, plain
from natter.agent.tool import Tool
from natter.llm.retry import FailedAttempt

WrittenCall = tuple[str, Any]
"""A name and its arguments."""

_OPENERS = (
    *("<tool_call>", "<tool_calls>", "<function_call>", "<function_calls>", "<function=", "<invoke name="),
    *("<TOOLCALL>", "<minimax:tool_call>", "]<]minimax[>[", "<seed:tool_call>", "[TOOL_CALLS]", "[TOOL_REQUEST]"),
    *("<|python_tag|>", "<|python_start|>", "<|tool_call", "<\uff5ctool\u2581call", "<\uff5cDSML\uff5c"),
    *("<|start|>assistant", "<|channel|>", "assistantcommentary to="),
)
_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_LONGEST_OPENER = max(map(len, _OPENERS))
_UNFINISHED_OPENER = re.compile(
    "(?:{})\\Z".format(
        "|".join({re.escape(o[:n]) for o in _OPENERS if o[0] in "<[" for n in range(1, len(o))}),
    )
)
_NAME = r"([\w.-]{1,256})"
_BAR = r"[|\uff5c]"
_DSML = rf"(?:{_BAR}DSML{_BAR} ?)?"
# What stands around and between calls, and says nothing about them.
_WRAPPERS = re.compile(
    rf"(?:[\s;,]|```|</?{_DSML}(?:minimax:|seed:)?(?:tool_?calls?|function_calls?|function)>|\]<\]minimax\[>\["
    rf"|<{_BAR}tool.calls?(?:.section)?(?:.begin|.start|.end)?{_BAR}?>|<\|start\|>assistant"
    r"|<\|(?:python_tag|python_start|python_end|eom_id|eot_id|im_end|call)\|>|\[(?:TOOL_CALLS|(?:END_)?TOOL_REQUEST)\])*+",
    re.IGNORECASE,
)
# A name, up to the JSON of its arguments.
_HEADING = re.compile(
    rf"(?:<function={_NAME}>"  # Llama
    rf"|function<{_BAR}tool.sep{_BAR}>{_NAME}\s*```json"  # DeepSeek V3
    rf"|functions\.{_NAME}:\d+\s*<\|tool_call_argument_begin\|>"  # Kimi
    rf"|(?:<\|channel\|>|assistant)?(?:commentary |analysis )?to=functions\.{_NAME}"  # gpt-oss
    r" ?(?:<\|constrain\|>)?(?:json)?(?:<\|message\|>)?"
    rf"|{_NAME}(?:\[ARGS\]|<{_BAR}tool.sep{_BAR}>|\n)?"  # Mistral, DeepSeek V3.1
    r")\s*(?=\{)"
)
# Calls with a tag for each argument: how one begins, an argument, and how it ends.
_TAGGED = [
    (re.compile(begin), re.compile(rf"\s*{argument}", re.DOTALL), re.compile(rf"\s*{end}"))
    for begin, argument, end in (
        (rf"<function={_NAME}>", r"<parameter=([^<>]+)>\n?(.*?)\n?</parameter>", "</function>"),  # Qwen
        (
            rf'<{_DSML}invoke name="{_NAME}">',  # MiniMax, DeepSeek V3.2
            rf'<{_DSML}parameter name="([^"]+)"[^<>]*>(.*?)</{_DSML}parameter>',
            rf"</{_DSML}invoke>",
        ),
        (_NAME, r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", "</tool_call>"),  # GLM
    )
]
_LIKE_A_CALL = re.compile(
    rf"\[?\s*\{{|<function=|<{_DSML}invoke|<{_BAR}DSML|\[?[\w.:-]{{1,256}}(?:[({{]|\[ARGS|\s*<arg_key|<{_BAR}tool)"
    r"|[^\n]{0,40}to=functions\."
)
_CODE = re.compile(r"(````|```|~~~).*?(?:\1|\Z)|`[^`\n]*`", re.DOTALL)
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)
# The keys of a call in JSON: for its name, for its arguments, and for what holds calls.
_NAME_KEYS = ("name", "tool", "tool_name", "function", "action", "recipient_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input", "tool_input", "action_input")
_HOLDER_KEYS = ("tool_calls", "tool_call", "tool_uses", "function_call", "function")
_IDLE_KEYS = ("id", "type", "index", "role")
_BROKEN_JSON = re.compile(
    r'\[?\s*\{{\s*(?:"(?:{holder})":[\s\[]*\{{.{{0,200}}?)?"(?:{name})":\s*"{tool}",\s*"(?:{arguments})":'.format(
        holder="|".join(_HOLDER_KEYS), name="|".join(_NAME_KEYS), tool=_NAME, arguments="|".join(_ARGUMENT_KEYS)
    ),
    re.DOTALL,
)
_JSON_STARTS = tuple(
    f'{lead}{{"{key}":'
    for lead in ("", "[", "```json")
    for key in (*_NAME_KEYS, *_ARGUMENT_KEYS, *_HOLDER_KEYS, *_IDLE_KEYS, "content")
)
_RECIPIENTS = ("to=functions.", "commentary to=functions.", "analysis to=functions.")
_WORD_STARTS = (*_RECIPIENTS, "functions.", "Action:")
_AS_CODE = re.compile(r"(?:print\()?(?:(?:functions|tools|default_api)\.)?([\w-]{1,256})\(")
_AS_ACTION = re.compile(rf"(?:Thought:.{{0,4000}}?\n)?Action: *{_NAME}\s*\nAction Input:", re.DOTALL)
_JSON = json.JSONDecoder(strict=False, parse_int=msgspec.json.decode)
_MAX_MENTIONS = 64
_MAX_PYTHON = 100_000


def find_calls(text: str, tools: Sequence[Tool]) -> tuple[int, list[WrittenCall] | FailedAttempt]:
    """Where the answer ends and calls begin, and those calls or why they must not be run.

    Calls are run only if they stand apart from the prose, end the text, and all name offered tools.
    """
    offered = {tool.name: tool for tool in tools}
    if offered and (bare := _bare_calls(text.strip(), offered)):
        return 0, bare
    if not ("<" in text or "[" in text or "to=" in text) or not _OPENER.search(text):
        return len(text), []
    outside_code = _CODE.sub(lambda code: "`" * len(code[0]), text)
    for opener, _ in zip(_OPENER.finditer(outside_code), range(_MAX_MENTIONS), strict=False):
        if found := _judge(text[: opener.start()], text[opener.start() :], offered):
            return opener.start(), found
    return len(text), []


class CallFilter:
    """Keeps what may be a written call out of the deltas, until the whole answer shows what it is.

    While it is `idle`, a piece with no `<` and no `[` need not come here.
    """

    __slots__ = ("_at_start", "_held", "_holding", "_tools", "idle")

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools
        self._held: list[str] = []
        self._holding = False
        self._at_start = True
        self.idle = False

    def feed(self, piece: str) -> str:
        """The text that can be shown now."""
        self._held.append(piece)
        if self._holding:
            return ""
        text = "".join(self._held)
        if self._at_start and self._may_be_bare(text):
            return ""
        self._at_start = False
        if "<" not in text and "[" not in text:
            self._held, self.idle = [], True
            return text
        opener = _OPENER.search(text)
        self._holding = bool(opener)
        opener = opener or _UNFINISHED_OPENER.search(text, max(0, len(text) - _LONGEST_OPENER))
        self._held = [text[opener.start() :]] if opener else []
        self.idle = not opener
        return text[: opener.start()] if opener else text

    def end(self, answer: str, removed: int) -> str:
        """What is still to be shown of the answer, from whose end `removed` characters of calls were taken."""
        unshown = sum(map(len, self._held)) - removed
        return answer[-unshown:] if unshown > 0 else ""

    def _may_be_bare(self, text: str) -> bool:
        start = "".join(text[:256].split())
        if not start:
            return len(text) < 256
        if not self._tools:
            return False
        if start[0] in "{[`":
            starts = (*_JSON_STARTS, *[f"[{tool.name}(" for tool in self._tools])
        else:
            start, starts = text.lstrip(), (*_WORD_STARTS, *[f"{tool.name}(" for tool in self._tools])
        self._holding = start.startswith(starts)
        return self._holding or (len(text) < 256 and any(other.startswith(start) for other in starts))


def _judge(before: str, written: str, offered: dict[str, Tool]) -> list[WrittenCall] | FailedAttempt:
    """No calls means that this is prose about them."""
    calls, rest = _read_calls(written, offered)
    alone = not before.strip()
    stands_apart = alone or before.rstrip(" \t")[-1] in "\n.!?\u3002" or before[-1].isalnum()
    names_a_tool = any(word in offered for word in re.findall(r"[\w-]+", written[:400]))
    enclosed = stands_apart and names_a_tool and written.rstrip().endswith(("call>", "calls>"))
    if not (calls or enclosed or _LIKE_A_CALL.match(rest) or (alone and not rest)) or not (offered or alone):
        return []
    if not stands_apart:
        ends_the_text = not rest or written.rstrip().endswith((">", "}", "]"))
        return _failure("inside a sentence") if ends_the_text and names_a_tool else []
    if calls and rest:
        return _failure("and went on after it") if alone or names_a_tool else []
    if not calls:
        goes_on = "</" in written and written.rpartition(">")[2].strip()
        return [] if goes_on and not names_a_tool else _failure("that is cut off or cannot be read")
    unknown = [name for name, _ in calls if name not in offered]
    return _failure(f"for {cut(unknown[0], 100)!r}, which it was not offered") if unknown else calls


def _bare_calls(text: str, offered: dict[str, Tool]) -> list[WrittenCall] | FailedAttempt:
    """Llama and some small models write the call with no tag, as their whole answer."""
    fenced = _FENCED.fullmatch(text)
    text = fenced[1].strip() if fenced else text.removeprefix("functools")  # Phi's prefix
    if not fenced and _is_untagged_command(text, offered):
        return _failure("in a form that natter does not run")
    if not text.startswith(("{", "[", "<") if fenced else ("{", "[", *_RECIPIENTS)):
        return []
    calls, rest = _read_calls(text, offered)
    if not calls or any(name not in offered for name, _ in calls):
        broken = (_HEADING if text.startswith(_RECIPIENTS) else _BROKEN_JSON).match(text)
        names_a_tool = broken and broken[broken.lastindex or 0] in offered
        return _failure("that cannot be read") if names_a_tool and not fenced else []
    if rest:
        return _failure("and went on after it")
    return _failure("in a code block") if fenced else calls


def _is_untagged_command(text: str, offered: dict[str, Tool]) -> bool:
    """Whether the text is nothing but `tool(...)`, or is an action in the ReAct style. Either could be an example."""
    if action := _AS_ACTION.match(text):
        return action[1] in offered
    code = _AS_CODE.match(text)
    if not code or code[1] not in offered or len(text) > _MAX_PYTHON:
        return False
    try:
        statements = ast.parse(text.replace(code[1], "tool")).body  # A tool's name need not be one of Python's.
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return all(isinstance(each, ast.Expr) and isinstance(each.value, ast.Call) for each in statements)


def _failure(how: str) -> FailedAttempt:
    return FailedAttempt(f"the model wrote a tool call as text {how}: check the server's tool-call parser")


def _read_calls(text: str, offered: dict[str, Tool]) -> tuple[list[WrittenCall], str]:
    """The calls that the text starts with, and what follows them."""
    calls: list[WrittenCall] = []
    position = 0
    while True:
        wrappers = _WRAPPERS.match(text, position)
        position = wrappers.end() if wrappers else position
        try:
            found, position = _read_tagged(text, position, offered) or _read_literal(text, position)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, msgspec.DecodeError):
            return calls, text[position:]
        calls += found


def _read_tagged(text: str, start: int, offered: dict[str, Tool]) -> tuple[list[WrittenCall], int] | None:
    for begin, argument, end in _TAGGED:
        if heading := begin.match(text, start):
            name, position, arguments = heading[1], heading.end(), {}
            while pair := argument.match(text, position):
                arguments[pair[1]], position = _typed(pair[2], pair[1], offered.get(name)), pair.end()
            # A word between two tags is a call only if it is a tool's name.
            if (ending := end.match(text, position)) and (arguments or name in offered or heading[0] != name):
                return [(name, arguments)], ending.end()
    return None


def _typed(value: str, key: str, tool: Tool | None) -> Any:
    """Between tags, a string has no quotes, so only the schema tells "12" from 12."""
    properties = tool.parameters.get("properties") if tool else None
    schema = properties.get(key) if isinstance(properties, dict) else None
    if isinstance(schema, dict):
        choices = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
        if any(isinstance(choice, dict) and "string" in choice.get("type", "") for choice in choices):
            return value
    try:
        return parse_json(value.encode())
    except msgspec.DecodeError:
        return {"True": True, "False": False}.get(value, value)


def _read_literal(text: str, start: int) -> tuple[list[WrittenCall], int]:
    """Reads JSON or a list of Python calls, and raises if there is neither."""
    if heading := _HEADING.match(text, start):
        arguments, end = _JSON.raw_decode(text, heading.end())
        return [(heading[heading.lastindex or 0], plain(arguments))], end
    if re.match(r"\[\s*\w+\(", text[start : start + 300]):
        end = text.rindex(")]", start, start + _MAX_PYTHON) + 2
        listed = ast.parse(text[start:end], mode="eval").body
        return [_python_call(node) for node in (listed.elts if isinstance(listed, ast.List) else [listed])], end
    value, end = _JSON.raw_decode(text, start)
    return _json_calls(value), end


def _json_calls(value: Any) -> list[WrittenCall]:
    if isinstance(value, list) and value:
        return [call for item in value for call in _json_calls(item)]
    fields = value if isinstance(value, dict) else {}
    for key in _HOLDER_KEYS:
        if isinstance(fields.get(key), dict | list) and fields.keys() <= {key, "content", *_IDLE_KEYS}:
            return _json_calls(fields[key])
    name = next((fields[key] for key in _NAME_KEYS if key in fields), None)
    key = next((key for key in _ARGUMENT_KEYS if key in fields), "")
    is_arguments = isinstance(fields.get(key), dict | str if key in ("arguments", "parameters") else dict)
    # Any other key, such as a description, makes it data about a tool.
    if isinstance(name, str) and is_arguments and len(fields.keys() - _IDLE_KEYS) == 2:
        return [(name.removeprefix("functions."), plain(fields[key]))]
    raise ValueError("not a call")


def _python_call(node: ast.expr) -> WrittenCall:
    match node:
        case ast.Call(func=ast.Name(id=name), args=[], keywords=keywords) if all(k.arg for k in keywords):
            return name, plain({keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords})
    raise ValueError("not a call")
