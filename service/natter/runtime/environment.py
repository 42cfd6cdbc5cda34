"""Reads `NATTER_<SECTION>__<KEY>` variables into the tables of a configuration."""

import contextlib
import json
import tomllib
from collections.abc import Mapping
from typing import Any

from msgspec import inspect

from natter.agent.errors import ConfigError
from natter.agent.text import well_formed

_PREFIX = "NATTER_"
_SEQUENCES = (inspect.ListType, inspect.VarTupleType)


def apply_environment(tables: dict[str, Any], environment: Mapping[str, str], schema: type) -> None:
    """A further `__` goes one level deeper: `NATTER_MCP__0__SUBJECT`, `NATTER_MODELS__FAST__MODEL`."""
    names = [name for name in environment if name.startswith(_PREFIX) and "__" in name[len(_PREFIX) :]]
    # Numbers in their natural order, since a list grows one entry at a time.
    for name in sorted(names, key=lambda name: [step.zfill(4) for step in name.split("__")]):
        steps = name[len(_PREFIX) :].lower().split("__")
        if well_formed(environment[name]) != environment[name]:
            raise ConfigError(f"{'.'.join(steps)}: the value is not UTF-8 (from {name})")
        try:
            _put(tables, inspect.type_info(schema), steps, environment[name])
        except LookupError:
            raise ConfigError(f"{'.'.join(steps)}: unknown key (from {name})") from None


def _put(container: Any, kind: inspect.Type, steps: list[str], text: str) -> None:
    key, child = _step(container, kind, steps[0])
    if len(steps) == 1:
        container[key] = _value(text, child)
        return
    child = next((one for one in _options(child) if not isinstance(one, inspect.NoneType)), child)
    if isinstance(container, dict):
        container.setdefault(key, [] if isinstance(child, _SEQUENCES) else {})
    _put(container[key], child, steps[1:], text)


def _step(container: Any, kind: inspect.Type, step: str) -> tuple[Any, inspect.Type]:
    if isinstance(container, dict) and isinstance(kind, inspect.StructType):
        return step, {field.encode_name: field.type for field in kind.fields}[step]
    if isinstance(container, dict) and isinstance(kind, inspect.DictType | inspect.AnyType):
        known = {key.lower().replace("-", "_"): key for key in container}
        return known.get(step, step), kind.value_type if isinstance(kind, inspect.DictType) else kind
    if isinstance(container, list) and isinstance(kind, _SEQUENCES):
        return _index(container, step), kind.item_type
    raise LookupError


def _index(entries: list[Any], step: str) -> int:
    """An entry goes by its number or its name. The next number, or a new name, adds one."""
    if step.isdecimal():
        if int(step) == len(entries):
            entries.append({})
        return range(len(entries))[int(step)]
    for index, entry in enumerate(entries):
        if isinstance(entry, dict) and str(entry.get("name")).lower().replace("-", "_") == step:
            return index
    entries.append({"name": step})
    return len(entries) - 1


def _value(text: str, kind: inspect.Type) -> Any:
    """Text stays text where the key takes text. The rest is TOML or JSON, and a list may be comma-separated."""
    options, stripped = _options(kind), text.strip()
    takes_list = any(isinstance(one, _SEQUENCES) for one in options)
    takes_text = any(isinstance(one, inspect.StrType | inspect.LiteralType) for one in options)
    if not stripped and any(isinstance(one, inspect.NoneType) for one in options):
        return None
    if takes_text and not (takes_list and stripped.startswith("[")):
        return text
    if takes_list and not stripped.startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    if stripped.lower() in ("true", "false"):
        return stripped.lower() == "true"
    with contextlib.suppress(ValueError):
        return tomllib.loads(f"value = {stripped}")["value"]
    with contextlib.suppress(ValueError):
        return json.loads(stripped)
    return text


def _options(kind: inspect.Type) -> tuple[inspect.Type, ...]:
    return kind.types if isinstance(kind, inspect.UnionType) else (kind,)
