"""Tool calls and `<think>` blocks that a model wrote as text, as when a server has no parser for its format."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from natter.agent.model import DeltaKind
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
    rf"|(?:<\|channel\|>|assistant)(?:commentary|analysis) to=functions\.{_NAME}"  # gpt-oss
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
_BARE_STARTS = tuple(f'{lead}{{"{key}":' for lead in ("", "[", "```json") for key in ("name", "type"))
_JSON = json.JSONDecoder(strict=False, parse_int=msgspec.json.decode)
_MAX_MENTIONS = 64
_MAX_PYTHON = 100_000

_CLOSING = "</think>"
_TAGS = {
    "<think>": _CLOSING,
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
}
_MAX_LEADING_SPACE = 256
# These models cannot answer without thinking, and their templates put the opening tag into the prompt.
_ALWAYS_THINKS = re.compile(r"qwen.*thinking|qwq|deepseek-r1|minimax-m2", re.IGNORECASE)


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
        if start[0] not in "{[`":
            return False
        starts = (*_BARE_STARTS, *(f"[{tool.name}(" for tool in self._tools))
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
    if not text.startswith(("{", "[", "<") if fenced else ("{", "[")):
        return []
    calls, rest = _read_calls(text, offered)
    if not calls or any(name not in offered for name, _ in calls):
        broken = re.match(rf'\[?\s*\{{\s*"name":\s*"{_NAME}",\s*"(?:arguments|parameters)":', text)
        return _failure("that cannot be read") if broken and broken[1] in offered and not fenced else []
    if rest:
        return _failure("and went on after it")
    return _failure("in a code block") if fenced else calls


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
    return [_json_call(item) for item in (value if isinstance(value, list) and value else [value])], end


def _json_call(value: Any) -> WrittenCall:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    match value:
        # Any other key, such as a description, makes it data about a tool.
        case {"name": str(name), "arguments": given, **others} | {"name": str(name), "parameters": given, **others}:
            if others.keys() <= {"id", "type"} and isinstance(given, dict | str):
                return name, plain(given)
    raise ValueError("not a call")


def _python_call(node: ast.expr) -> WrittenCall:
    match node:
        case ast.Call(func=ast.Name(id=name), args=[], keywords=keywords) if all(k.arg for k in keywords):
            return name, plain({keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords})
    raise ValueError("not a call")


def split_unopened(text: str) -> tuple[str, str]:
    """The reasoning before a `</think>` that nothing opened, and the reply. A tag that is only mentioned stays."""
    before, closing, after = text.partition(_CLOSING)
    if not closing or "<think>" in before or before.count("`") % 2:
        return "", text
    if before[-1:] in "\n":
        closes = not after.startswith(" ")
    else:
        closes = before[-1] not in " \t\"'([*\u201c\u2018" or (before.endswith(". ") and after[:1] == "\n")
    return (before, after.lstrip()) if closes else ("", text)


def split_whole(text: str) -> tuple[str, str]:
    """The reasoning and the reply in a whole text."""
    tags = ThinkTags()
    pieces = [*tags.feed(text), tags.end()]
    reasoning, reply = ("".join(piece for kind, piece in pieces if kind == wanted) for wanted in ("reasoning", "text"))
    return (reasoning, reply) if reply != text else split_unopened(text)


class ThinkTags:
    """Once `passed` is true, all further text is reply and need not come here.

    The text of a model that always thinks is held back until its closing tag. `waiting` counts those characters.
    """

    __slots__ = ("_closing", "_held", "_model", "_unopened", "passed", "thought", "waiting")

    def __init__(self, model: str = "") -> None:
        self.passed = False
        self.thought = False
        self.waiting = 0
        self._model = model
        self._held = ""
        self._closing = ""
        self._unopened: list[str] = []

    def reasoning_came_apart(self) -> None:
        """The server parses reasoning itself, so text with no opening tag is reply."""
        self._model = ""

    def feed(self, piece: str) -> list[tuple[DeltaKind, str]]:
        text, self._held = self._held + piece, ""
        if self._closing:
            return self._inside(text)
        if self._unopened:
            return self._wait(text)
        start = text.lstrip()
        if self.thought:
            self.passed = bool(start)
            return [("text", start)]
        if len(text) - len(start) <= _MAX_LEADING_SPACE and start[:1] in "<[":
            for tag, closing in _TAGS.items():
                if start.startswith(tag):
                    self._closing = closing
                    return self._inside(start[len(tag) :])
                if tag.startswith(start):
                    self._held = text
                    return []
        if _ALWAYS_THINKS.search(self._model):
            return self._wait(text)
        self.passed = True
        return [("text", text)]

    def end(self, *, cut_off: bool = False) -> tuple[DeltaKind, str]:
        """What was held back. An answer that was cut off before its closing tag is all reasoning."""
        unopened = "".join(self._unopened)
        thinking = self._closing or (unopened and cut_off and _CLOSING not in unopened)
        return "reasoning" if thinking else "text", unopened + self._held

    def _inside(self, text: str) -> list[tuple[DeltaKind, str]]:
        reasoning, closed, rest = text.partition(self._closing)
        if closed:
            self._closing, self.thought = "", True
            return [("reasoning", reasoning), *self.feed(rest)]
        start = text.rfind(self._closing[0])
        if start >= 0 and self._closing.startswith(text[start:]):
            reasoning, self._held = text[:start], text[start:]
        return [("reasoning", reasoning)]

    def _wait(self, piece: str) -> list[tuple[DeltaKind, str]]:
        if piece:
            self._unopened.append(piece)
            self.waiting += len(piece)
        # What follows the tag tells whether it closes anything.
        if _CLOSING not in "".join(self._unopened[-len(_CLOSING) - 2 :])[:-2]:
            return []
        text = "".join(self._unopened)
        reasoning, reply = split_unopened(text)
        self._unopened, self.waiting = [], 0
        self.thought, self.passed = reply != text, bool(reply)
        return [("reasoning", reasoning), ("text", reply)]
