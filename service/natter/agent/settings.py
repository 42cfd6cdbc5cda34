"""The base of every section of the configuration. Each section is defined beside the code that reads it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from natter.agent.errors import ConfigError

S = TypeVar("S", bound="Section")

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=366 * 86400)]
Name = Annotated[str, Meta(min_length=1)]
Subject = Annotated[str, Meta(pattern=r"\A[^\s.*>]+(\.[^\s.*>]+)*\Z")]

_LOCATED = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>.*)`)?", re.DOTALL)
_FIELD = re.compile(r"Object (?P<what>contains unknown|missing required) field `(?P<name>.*)`")


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Check a rule across keys in `__post_init__`, raising a `ValueError` that names them."""


def to_section(tables: Mapping[str, Any], kind: type[S]) -> S:
    """Raises a `ConfigError` that names the key."""
    try:
        return msgspec.convert(tables, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(_naming_the_key(str(error))) from None


def _naming_the_key(message: str) -> str:
    located = _LOCATED.fullmatch(message)
    assert located
    problem, path = located["problem"], (located["path"] or "").replace("[...]", ".<name>")
    if about := _FIELD.fullmatch(problem):
        key = f"{path}.{about['name']}".lstrip(".")
        return f"{key}: {'unknown key' if about['what'].startswith('contains') else 'this key is required'}"
    if about := re.match(r"`(\w+)` (.*)", problem):
        return f"{path}.{about[1]}: {about[2]}"
    return f"{path}: {problem}"
