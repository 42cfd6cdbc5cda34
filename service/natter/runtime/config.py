"""The whole configuration: a TOML file, overridden by `NATTER_<SECTION>__<KEY>` variables."""

import codecs
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import field

from natter.agent.errors import ConfigError
from natter.agent.settings import Name, Section, to_section
from natter.bus.settings import Limits, NatsSettings
from natter.conversation.settings import AgentSettings, Budget
from natter.llm.settings import ModelSettings
from natter.mcp.settings import McpSettings
from natter.resources.settings import ResourceSettings
from natter.runtime.environment import apply_environment
from natter.runtime.settings import HttpSettings, LogSettings, SessionSettings
from natter.runtime.tracing import TracingSettings
from natter.session.compaction import CompactionSettings
from natter.synadia.settings import SynadiaSettings
from natter.tools.settings import ToolSettings
from natter.tools.workspace.settings import WorkspaceSettings


class Config(Section, frozen=True):
    nats: NatsSettings = field(default_factory=NatsSettings)
    llm: ModelSettings = field(default_factory=ModelSettings)
    models: dict[Name, ModelSettings] = field(default_factory=dict)
    agent: AgentSettings = field(default_factory=AgentSettings)
    mcp: list[McpSettings] = field(default_factory=list)
    tools: ToolSettings = field(default_factory=ToolSettings)
    resources: ResourceSettings = field(default_factory=ResourceSettings)
    workspace: WorkspaceSettings = field(default_factory=WorkspaceSettings)
    budget: Budget = field(default_factory=Budget)
    limits: Limits = field(default_factory=Limits)
    session: SessionSettings = field(default_factory=SessionSettings)
    compaction: CompactionSettings = field(default_factory=CompactionSettings)
    http: HttpSettings = field(default_factory=HttpSettings)
    log: LogSettings = field(default_factory=LogSettings)
    tracing: TracingSettings = field(default_factory=TracingSettings)
    synadia: SynadiaSettings = field(default_factory=SynadiaSettings)


def load_config(path: Path | str | None = None, environment: Mapping[str, str] | None = None) -> Config:
    sections = _read_toml(Path(path)) if path else {}
    apply_environment(sections, os.environ if environment is None else environment, Config)
    return to_section(sections, Config)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
