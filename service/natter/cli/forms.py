"""A tool server's question in the terminal chat: a form that is filled in line by line, or a link."""

from typing import Any
from urllib.parse import urlsplit

from natter.agent.errors import ToolError
from natter.agent.questions import Question
from natter.cli.common import escaped, one_line, spaced_json

ACTIONS = {"/decline": "decline", "/cancel": "cancel"}
_YES_OR_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


class Form:
    """Show `intro`, then `prompt` before each line, until `take` returns the answer."""

    def __init__(self, question: Question) -> None:
        self._question = question
        schema = question.schema or {}
        fields = (schema.get("properties") or {}).items()
        self._fields = [(name, field if isinstance(field, dict) else {}) for name, field in fields]
        self._required = schema.get("required") or ()
        self._values = {name: field["default"] for name, field in self._fields if field.get("default") is not None}
        self._at = 0

    @property
    def intro(self) -> str:
        return one_line(f"{self._question.server} asks: {self._question.message}")

    @property
    def prompt(self) -> str:
        if url := self._question.url:
            host = ascii(urlsplit(url).hostname)  # which shows up letters that only look like Latin ones
            return f"it wants you to open a page at {host}:\n  {escaped(url)}\nhave you done so? [y/n]"
        if self._at == len(self._fields):
            return f"send {spaced_json(self._values)}? [y/n{', or e to edit' if self._fields else ''}]"
        name, field = self._fields[self._at]
        hints = [field.get("description"), field.get("format"), field.get("type") == "boolean" and "y or n"]
        if choices := _choices(field):
            hints.append(", ".join([f"{number}) {title}" for number, (_, title) in enumerate(choices, 1)]))
        hints += [field.get("type") == "array" and "several, with commas", name not in self._required and "optional"]
        hint = f" ({'; '.join(map(str, given))})" if (given := list(filter(None, hints))) else ""
        default = f" [{spaced_json(self._values[name])}]" if name in self._values else ""
        return one_line(f"{field.get('title') or name}{hint}{default}:")

    def take(self, line: str) -> dict[str, Any] | None:
        """The content for `resolve`, once there is one. A `ValueError` says why the line does not fit."""
        text = line.strip()
        answer: dict[str, Any] = {"number": self._question.number}
        if text in ACTIONS:
            return answer | {"action": ACTIONS[text]}
        if self._at < len(self._fields):
            self._fill(*self._fields[self._at], text)
            self._at += 1
        elif text.lower() == "e":
            self._at = 0
        elif text.lower() not in _YES_OR_NO:
            raise ValueError("type y or n")
        elif not _YES_OR_NO[text.lower()]:
            return answer | {"action": "decline"}
        else:
            return answer | {"action": "accept"} | ({} if self._question.url else {"content": self._values})
        return None

    def _fill(self, name: str, field: dict[str, Any], text: str) -> None:
        from natter.tools.schema import ArgumentSchema

        if not text:
            if name in self._required and name not in self._values:
                raise ValueError("this is required")
            return
        value: Any = _chosen(field, text)
        if field.get("type") == "array":
            value = [_chosen(field, word.strip()) for word in text.split(",") if word.strip()]
        elif field.get("type") == "boolean":
            value = _YES_OR_NO.get(text.lower(), text)
        try:
            self._values |= ArgumentSchema({"properties": {name: field}}).check({name: value})
        except ToolError as error:
            raise ValueError(str(error).removeprefix("Invalid arguments: ")) from None


def _choices(field: dict[str, Any]) -> list[tuple[Any, str]]:
    """Each value, with its title."""
    holder = items if isinstance(items := field.get("items"), dict) else field
    if options := holder.get("oneOf") or holder.get("anyOf"):
        titled = [one for one in options if isinstance(one, dict) and "const" in one]
        return [(one["const"], str(one.get("title") or one["const"])) for one in titled]
    values, titles = holder.get("enum") or [], holder.get("enumNames")
    titles = titles if isinstance(titles, list) and len(titles) == len(values) else values
    return list(zip(values, map(str, titles), strict=True))


def _chosen(field: dict[str, Any], text: str) -> Any:
    """A choice goes by its value or title, and else by its number."""
    choices = _choices(field)
    named = [value for value, title in choices if text.casefold() in (str(value).casefold(), title.casefold())]
    numbered = [value for number, (value, _) in enumerate(choices, 1) if text == str(number)]
    return next(iter([*named, *numbered]), text)
