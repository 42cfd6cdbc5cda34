"""Everything that the demo runs: a private nats-server, the wine tools, a model and the service."""

import contextlib
import json
import os
import tempfile
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from natter.agent.errors import ConfigError
from natter.demo.model import scripted_model
from natter.demo.replica import Replica
from natter.demo.shop import SUBJECT, open_shop
from natter.testing import NatsServer, ToolServer

_OPENAI_MODEL = "gpt-6-luna"
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Stack:
    """`model` is None for the scripted one."""

    nats_url: str
    model: str | None
    replica: Replica


def real_model(environment: Mapping[str, str]) -> str | None:
    """The name of the model that the environment points at, if it points at one."""
    llm = {
        key.removeprefix("NATTER_LLM__"): value for key, value in environment.items() if key.startswith("NATTER_LLM__")
    }
    if "MODEL" in llm:
        return llm["MODEL"]
    if llm.get("API", "openai") not in ("openai", "responses"):
        raise ConfigError("llm.model: name the model with --model")
    if "BASE_URL" in llm:
        return "default"  # a server with one model takes any name
    return _OPENAI_MODEL if "OPENAI_API_KEY" in environment else None


@contextlib.asynccontextmanager
async def run_stack(
    overrides: Mapping[str, str], *, nats_config: str = "", pace_s: float | None = None
) -> AsyncIterator[Stack]:
    """The children are in sessions of their own, so that Ctrl-C is the chat's alone. All end with the block."""
    elsewhere = ("NATTER_NATS__", "NATTER_HTTP__")  # these would move the service off the demo's own NATS and port
    environment = {key: value for key, value in os.environ.items() if value and not key.startswith(elsewhere)}
    environment.update(overrides)
    model = real_model(environment)
    async with contextlib.AsyncExitStack() as parts:
        folder = Path(parts.enter_context(tempfile.TemporaryDirectory(prefix="natter-demo-")))
        nats = parts.enter_context(NatsServer(config=nats_config, detached=True))
        shop = await parts.enter_async_context(open_shop(folder / "shop.db"))
        await parts.enter_async_context(ToolServer(nats.url, SUBJECT, shop.tools))
        llm = {"model": model or "scripted"}
        if not model:
            llm["base_url"] = (await parts.enter_async_context(scripted_model(pace_s=pace_s))).url
        (folder / "natter.toml").write_text(_configuration(nats.url, llm), "utf-8")
        replica = Replica(folder / "natter.toml", folder / "service.log", environment, cwd=folder)
        parts.callback(replica.kill)
        await replica.start()
        yield Stack(nats.url, model, replica)


def _configuration(nats_url: str, llm: Mapping[str, str]) -> str:
    sections: dict[str, Mapping[str, object]] = {
        "[nats]": {"url": nats_url},
        "[llm]": llm,
        "[agent]": {"system_prompt": (_HERE / "prompt.md").read_text("utf-8")},
        "[resources]": {"skills": [str(_HERE / "skills")]},
        "[tools]": {"approval": ["reserve"]},
        "[[mcp]]": {"name": "cellar", "subject": SUBJECT},
    }
    lines = []
    for title, keys in sections.items():
        lines += [title, *[f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()], ""]
    return "\n".join(lines)
