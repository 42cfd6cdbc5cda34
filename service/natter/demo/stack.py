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
from natter.testing.nats_server import free_port

_OPENAI_MODEL = "gpt-6-luna"
_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Stack:
    """`model` is None for the scripted one."""

    nats_url: str
    model: str | None
    log: Path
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
    base_url: str | None = None, model: str | None = None, *, nats_config: str = "", pace_s: float | None = None
) -> AsyncIterator[Stack]:
    """The children are in sessions of their own, so that Ctrl-C is the chat's alone. All end with the block."""
    environment = _service_environment(base_url, model)
    model = real_model(environment)
    async with contextlib.AsyncExitStack() as parts:
        folder = Path(parts.enter_context(tempfile.TemporaryDirectory(prefix="natter-demo-")))
        nats = parts.enter_context(NatsServer(config=nats_config, detached=True))
        shop = await parts.enter_async_context(open_shop(folder / "shop.db"))
        await parts.enter_async_context(ToolServer(nats.url, SUBJECT, shop.tools))
        llm = {"model": model or "scripted"}
        if not model:
            llm["base_url"] = (await parts.enter_async_context(scripted_model(pace_s=pace_s))).url
        listen, log = f"127.0.0.1:{free_port()}", folder / "service.log"
        (folder / "natter.toml").write_text(_configuration(nats.url, listen, llm), "utf-8")
        replica = Replica(folder / "natter.toml", listen, log, environment)
        parts.callback(replica.kill)
        await replica.start()
        yield Stack(nats.url, model, log, replica)


def _service_environment(base_url: str | None, model: str | None) -> dict[str, str]:
    """Without the variables that would move the service off the demo's own NATS and port."""
    elsewhere = ("NATTER_NATS__", "NATTER_HTTP__")
    flags = {
        key: value for key, value in {"NATTER_LLM__BASE_URL": base_url, "NATTER_LLM__MODEL": model}.items() if value
    }
    return {key: value for key, value in os.environ.items() if value and not key.startswith(elsewhere)} | flags


def _configuration(nats_url: str, listen: str, llm: Mapping[str, str]) -> str:
    sections: dict[str, Mapping[str, object]] = {
        "[nats]": {"url": nats_url},
        "[http]": {"listen": listen},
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
