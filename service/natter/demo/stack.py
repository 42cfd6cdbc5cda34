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
from natter.demo.replica import ReplicaProcess
from natter.demo.shop import SUBJECT, open_shop
from natter.testing import NatsServer, ToolServer

_OPENAI_MODEL = "gpt-6-luna"
_HERE = Path(__file__).parent
COMPLAINTS = {
    "description": "For a customer who is unhappy with a wine or an order.",
    "system_prompt": "You handle a wine shop's complaints. Apologise, and find out what went wrong. Promise no refund. "
    "For all else, hand back.",
    "handoffs": ["default"],
}


@dataclass(frozen=True)
class Stack:
    """`model` is None for the scripted one."""

    nats_url: str
    model: str | None
    replica: ReplicaProcess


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
async def run_stack(overrides: Mapping[str, str], *, pace_s: float | None = None) -> AsyncIterator[Stack]:
    """The children are in sessions of their own, so that Ctrl-C is the chat's alone. All end with the block."""
    elsewhere = ("NATTER_NATS__", "NATTER_HTTP__")  # these would move the service off the demo's own NATS and port
    environment = {key: value for key, value in os.environ.items() if value and not key.startswith(elsewhere)}
    environment.update(overrides)
    model = real_model(environment)
    async with contextlib.AsyncExitStack() as parts:
        folder = Path(parts.enter_context(tempfile.TemporaryDirectory(prefix="natter-demo-")))
        nats = parts.enter_context(NatsServer(detached=True))
        shop = await parts.enter_async_context(open_shop(folder / "shop.db"))
        await parts.enter_async_context(ToolServer(nats.url, SUBJECT, shop.tools))
        settings = {
            "NATTER_NATS__URL": nats.url,
            "NATTER_LLM__MODEL": model or "scripted",
            "NATTER_AGENT__SYSTEM_PROMPT": (_HERE / "prompt.md").read_text("utf-8"),
            "NATTER_RESOURCES__SKILLS": json.dumps([str(_HERE / "skills")]),
            "NATTER_TOOLS__APPROVAL": "reserve",
            "NATTER_TOOLS__PYTHON": json.dumps(["natter.tools.reminders", "natter.tools.clock"]),
            "NATTER_AGENT__HOOKS": "natter.demo.orders",
            "NATTER_AGENT__HANDOFFS": "complaints",
            "NATTER_AGENTS__COMPLAINTS": json.dumps(COMPLAINTS),
            "NATTER_MEMORY__ENABLED": "true",
            "NATTER_MCP__0__NAME": "cellar",
            "NATTER_MCP__0__SUBJECT": SUBJECT,
        }
        if not model:
            settings["NATTER_LLM__BASE_URL"] = (await parts.enter_async_context(scripted_model(pace_s=pace_s))).url
        replica = ReplicaProcess([], folder / "service.log", settings | environment, cwd=folder)
        parts.callback(replica.kill)
        await replica.start()
        yield Stack(nats.url, model, replica)
