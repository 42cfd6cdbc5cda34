"""Tool search on the tools, questions and labels of the Berkeley Function Calling Leaderboard (Apache 2.0)."""

import asyncio
import functools
import hashlib
import importlib.util
import json
import re
import statistics
import subprocess
import sys
import time
import zipfile

from natter import Agent, ChatModel
from natter.agent.tool import SEARCH_TOOLS, Tool
from natter.testing import ScriptedModel
from natter.tools.ranking import Ranker
from tests.programs import CACHE
from tests.real_model.minilm import load_minilm

RELEASE = "2026.3.23"
SETS = {"written": ("simple_python", "multiple"), "live": ("live_simple", "live_multiple")}
TOOLS = 1000
_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


def _rows():
    """From the leaderboard's own package, which is only unzipped."""
    wheel = CACHE / f"bfcl_eval-{RELEASE}-py3-none-any.whl"
    if not wheel.exists():
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*download, "--dest", CACHE, f"bfcl-eval=={RELEASE}"], check=True)
    with zipfile.ZipFile(wheel) as files:
        for kind, names in SETS.items():
            for name in names:
                rows, answers = (
                    map(json.loads, files.read(f"bfcl_eval/data/{folder}BFCL_v4_{name}.json").splitlines())
                    for folder in ("", "possible_answer/")
                )
                for row, answer in zip(rows, answers, strict=True):
                    yield kind, row, next(iter(answer["ground_truth"][0]))


def _name(name):
    return re.sub(r"[^\w-]", "_", name)[:64]


def _digest(text):
    return hashlib.sha256(text.encode()).digest()


def _as_json_schema(node):
    return node | {"type": _TYPES[node["type"]]} if node.get("type") in list(_TYPES) else node


async def _unused(*_):
    raise AssertionError("the scripted model calls no tool")


def load(held_out):
    """The tools, and a (kind, question, right tool) for each question of one half.

    A name has its first definition. A question counts if its right tool is that very one.
    The halves share no right tool. Tune the ranking only on `tool_search_tuning`.
    """
    rows, known = list(_rows()), {}
    for _, row, _ in rows:
        for function in row["function"]:
            known.setdefault(_name(function["name"]), function)
    chosen = {name: known[name] for name in sorted(known, key=_digest)[:TOOLS]}
    questions = {}
    for kind, row, right in rows:
        meant, name = next(one for one in row["function"] if one["name"] == right), _name(right)
        is_listed = name in chosen and chosen[name]["description"] == meant["description"]
        if is_listed and _digest(name)[-1] % 2 == held_out:
            text = " ".join(message["content"] for message in row["question"][0] if message["role"] == "user")
            questions.setdefault(text, (kind, text, name))
    tools = [
        Tool(
            name,
            one["description"],
            json.loads(json.dumps(one["parameters"]), object_hook=_as_json_schema),
            _unused,
            _unused,
        )
        for name, one in chosen.items()
    ]
    return tuple(tools), list(questions.values())


async def _first_request(model, tools, text, discovery):
    chat = ChatModel("scripted", base_url=model.url, api_key_env="", context_window=10_000_000)
    async with Agent(chat, tools=tools, settings={"tools": {"discovery": discovery}}) as agent:
        await agent.prompt(text)
    return model.requests[-1]


_minilm = functools.cache(load_minilm)


def embed(texts):
    return _minilm()(texts)


async def _hit_rates(label, ranker, tools, questions):
    names, started = {tool.name for tool in tools}, time.perf_counter()
    while not await ranker.rank(tools, "qqqq" if label == "both" else "weather", names, 5):  # until all are embedded
        assert time.perf_counter() - started < 600
        await asyncio.sleep(1)
    ready, found = time.perf_counter(), []
    for kind, text, right in questions:
        found.append((kind, right in [match.tool.name for match in await ranker.rank(tools, text, names, 5)]))
    figures = {f"{label}: ready, s": ready - started}
    figures[f"{label}: search, ms"] = (time.perf_counter() - ready) * 1000 / len(found)
    for wanted in ("all", *SETS):
        hits = [hit for kind, hit in found if wanted in ("all", kind)]
        figures[f"{label}: hits, {wanted} ({len(hits)})"] = 100 * statistics.mean(hits)
    return figures


async def tool_search(held_out=True):
    """1,000 tools: how often the right one is among the first five, in percent, and the size of a request."""
    tools, questions = load(held_out)
    figures = await _hit_rates("words", Ranker(None), tools, questions)
    if importlib.util.find_spec("onnxruntime"):
        _minilm()
        figures |= await _hit_rates("both", Ranker(f"{__name__}:embed"), tools, questions)
    else:
        figures["both"] = "needs tests/real_model/requirements-sommelier.txt"
    async with ScriptedModel(lambda _: "ok") as model:
        whole = await _first_request(model, tools, questions[0][1], "eager")
        sample = [await _first_request(model, tools, text, "search") for _, text, _ in questions[::40]]
    assert len(whole["tools"]) == TOOLS and all(SEARCH_TOOLS in json.dumps(one["tools"]) for one in sample)
    figures["largest request, % of eager"] = 100 * max(len(json.dumps(one)) for one in sample) / len(json.dumps(whole))
    sizes = sorted(len(json.dumps(one)) for one in whole["tools"])
    figures["48 largest tools, % of eager"] = 100 * sum(sizes[-48:]) / len(json.dumps(whole))
    figures["eager request, KB"] = len(json.dumps(whole)) / 1000
    return figures


async def tool_search_tuning():
    """The same, with the half of the questions that the ranking is tuned on."""
    return await tool_search(held_out=False)


MEASURES = {"tool_search": tool_search, "tool_search_tuning": tool_search_tuning}
