"""Everything that the demo runs: a private nats-server, the wine tools, a model and the service."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import httpx

from natter.agent.errors import ConfigError
from natter.demo.model import scripted_model
from natter.demo.shop import SUBJECT, Shop
from natter.testing import NatsServer, ToolServer
from natter.testing.nats_server import free_port

_OPENAI_MODEL = "gpt-5-mini"
_SYSTEM_PROMPT = (
    "You serve the customers of a small wine shop. Recommend only wines that search_wines has found, with their "
    "prices in euros. Use reserve when a customer wants bottles. Be brief."
)
_START_TIMEOUT_S = 60


@dataclass(frozen=True)
class Stack:
    """`model` is None for the scripted one."""

    nats_url: str
    model: str | None
    log: Path


def real_model(environment: Mapping[str, str]) -> str | None:
    """The name of the model that the environment points at, if it points at one."""
    llm = {
        key.removeprefix("NATTER_LLM__"): value for key, value in environment.items() if key.startswith("NATTER_LLM__")
    }
    if "MODEL" in llm:
        return llm["MODEL"]
    if llm.get("API", "openai") != "openai":
        raise ConfigError("llm.model: name the model with --model")
    if "BASE_URL" in llm:
        return "default"  # a server with one model takes any name
    return _OPENAI_MODEL if "OPENAI_API_KEY" in environment else None


@contextlib.asynccontextmanager
async def run_stack(base_url: str | None = None, model: str | None = None) -> AsyncIterator[Stack]:
    """The children are in sessions of their own, so that Ctrl-C is the chat's alone. All end with the block."""
    environment = _service_environment(base_url, model)
    model = real_model(environment)
    async with contextlib.AsyncExitStack() as parts:
        folder = Path(parts.enter_context(tempfile.TemporaryDirectory(prefix="natter-demo-")))
        nats = parts.enter_context(NatsServer(detached=True))
        await parts.enter_async_context(ToolServer(nats.url, SUBJECT, Shop(folder / "shop.db").tools))
        llm = {"model": model or "scripted"}
        if not model:
            llm["base_url"] = (await parts.enter_async_context(scripted_model())).url
        listen, log = f"127.0.0.1:{free_port()}", folder / "service.log"
        (folder / "natter.toml").write_text(_configuration(nats.url, listen, llm))
        service = _start_service(folder / "natter.toml", log, environment)
        parts.callback(_kill, service)
        await _wait_until_ready(service, listen, log)
        yield Stack(nats.url, model, log)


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
        "[agent]": {"system_prompt": _SYSTEM_PROMPT},
        "[tools]": {"approval": ["reserve"]},
        "[[mcp]]": {"name": "cellar", "subject": SUBJECT},
    }
    lines = []
    for title, keys in sections.items():
        lines += [title, *[f"{key} = {json.dumps(value)}" for key, value in keys.items()], ""]
    return "\n".join(lines)


def _start_service(config: Path, log: Path, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "natter", "serve", "--config", str(config)]
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            cwd=config.parent,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def _kill(service: subprocess.Popen[bytes]) -> None:
    """There is nothing to drain for: the data goes with the folder."""
    service.kill()
    service.wait()


async def _wait_until_ready(service: subprocess.Popen[bytes], listen: str, log: Path) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_S
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:  # plain HTTP: skip loading certificates
        while service.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if (await http.get(f"http://{listen}/readyz")).is_success:
                    return
            await asyncio.sleep(0.05)
    last_words = log.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("natter: ")
    raise ConfigError(f"the service did not start: {last_words or 'it is not ready in time'}")
