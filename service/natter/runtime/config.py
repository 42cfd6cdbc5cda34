"""The whole configuration: a TOML file, overridden by `NATTER_<SECTION>__<KEY>` variables."""

import contextlib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, field, inspect

from natter.agent.errors import ConfigError
from natter.agent.settings import Count, Name, Seconds, Section, split_address, to_section
from natter.agent.text import decode_text, well_formed
from natter.bus.settings import NatsSettings
from natter.conversation.memory import MemorySettings
from natter.conversation.settings import AgentSettings, Budget, NamedAgent
from natter.files.reader import FileSettings
from natter.gateways.http.settings import GatewaySettings
from natter.gateways.synadia.settings import SynadiaSettings
from natter.llm.settings import ModelSettings
from natter.mcp.client import McpSettings
from natter.protocol.inputs import Limits
from natter.resources.settings import ResourceSettings
from natter.runtime.observability.tracing import TracingSettings
from natter.session.compaction import CompactionSettings
from natter.tools.settings import ToolSettings
from natter.tools.workspace.settings import WorkspaceSettings

_PREFIX = "NATTER_"
_SEQUENCES = (inspect.ListType, inspect.VarTupleType)


class SessionSettings(Section, frozen=True):
    idle_timeout_s: Seconds = 3600
    cache_bytes: Count = 128 << 20
    retention_days: Annotated[float, Meta(gt=0, le=36500)] | None = None


class HttpSettings(Section, frozen=True):
    listen: str = "127.0.0.1:9464"

    def __post_init__(self) -> None:
        split_address(self.listen, "listen")

    @property
    def address(self) -> tuple[str, int]:
        return split_address(self.listen, "listen")


class LogSettings(Section, frozen=True):
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["auto", "json", "console"] = "auto"


class Config(Section, frozen=True):
    nats: NatsSettings = field(default_factory=NatsSettings)
    llm: ModelSettings = field(default_factory=ModelSettings)
    models: dict[Name, ModelSettings] = field(default_factory=dict)
    agent: AgentSettings = field(default_factory=AgentSettings)
    agents: dict[str, NamedAgent] = field(default_factory=dict)
    mcp: list[McpSettings] = field(default_factory=list)
    tools: ToolSettings = field(default_factory=ToolSettings)
    resources: ResourceSettings = field(default_factory=ResourceSettings)
    workspace: WorkspaceSettings = field(default_factory=WorkspaceSettings)
    files: FileSettings = field(default_factory=FileSettings)
    memory: MemorySettings = field(default_factory=MemorySettings)
    budget: Budget = field(default_factory=Budget)
    limits: Limits = field(default_factory=Limits)
    session: SessionSettings = field(default_factory=SessionSettings)
    compaction: CompactionSettings = field(default_factory=CompactionSettings)
    http: HttpSettings = field(default_factory=HttpSettings)
    log: LogSettings = field(default_factory=LogSettings)
    tracing: TracingSettings = field(default_factory=TracingSettings)
    synadia: SynadiaSettings = field(default_factory=SynadiaSettings)
    gateway: GatewaySettings = field(default_factory=GatewaySettings)


class GatewayConfig(Section, frozen=True):
    """The sections that the HTTP gateway reads."""

    nats: NatsSettings = field(default_factory=NatsSettings)
    gateway: GatewaySettings = field(default_factory=GatewaySettings)
    limits: Limits = field(default_factory=Limits)
    log: LogSettings = field(default_factory=LogSettings)
    tracing: TracingSettings = field(default_factory=TracingSettings)


def load_gateway_config(path: Path | None) -> GatewayConfig:
    """The file may be a replica's. Its other sections are not checked, as their secrets need not be here."""
    sections = _read_toml(path) if path else {}
    apply_environment(sections, os.environ, Config)
    others = set(Config.__struct_fields__) - set(GatewayConfig.__struct_fields__)
    return to_section({name: table for name, table in sections.items() if name not in others}, GatewayConfig)


def load_config(path: Path | str | None = None, environment: Mapping[str, str] | None = None) -> Config:
    sections = _read_toml(Path(path)) if path else {}
    apply_environment(sections, os.environ if environment is None else environment, Config)
    return to_section(sections, Config)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text := decode_text(path.read_bytes()))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        # The line may hold a secret and is not quoted, so what an editor does not show is named.
        place = re.search(r"line (\d+), column (\d+)", str(error))
        found = re.split(r"\r?\n", text)[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
        unseen = "" if found.isprintable() or found == "\t" else f"; the invisible character {found!r} is there"
        raise ConfigError(f"{path} is not valid TOML: {error}{unseen}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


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
