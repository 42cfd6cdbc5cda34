import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

from natter import Agent
from natter.agent.messages import text_of
from natter.testing import call
from tests.resources.support import put, skill
from tests.rig import until


@pytest.fixture
def resources(tmp_path):
    put(tmp_path, {"skills/wine/SKILL.md": skill("Pairs wine", "Ask first."), "templates/pair.md": "Pair $1"})
    return {"skills": [str(tmp_path / "skills")], "templates": [str(tmp_path / "templates")]}


@contextlib.asynccontextmanager
async def serving(rig, **sections):
    """`natter serve` as a process. Gives a function that sends SIGHUP and returns the log line that it waits for."""
    variables = {
        f"NATTER_{name}__{key}".upper(): value if isinstance(value, str) else json.dumps(value)
        for name, keys in rig.sections(**sections).items()
        for key, value in dict(keys).items()
    }
    command = [sys.executable, "-m", "natter", "serve"]
    process = await asyncio.create_subprocess_exec(*command, env=os.environ | variables, stderr=subprocess.PIPE)

    async def logged(event_type):
        async for line in process.stderr:
            if f'"event_type":"{event_type}"'.encode() in line:
                return json.loads(line)
        pytest.fail(f"the process ended with {await process.wait()} before logging {event_type}")

    async def hang_up(event_type):
        process.send_signal(signal.SIGHUP)
        return await logged(event_type)

    try:
        await logged("serving")
        yield hang_up
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@pytest.mark.parametrize("discovery", ["eager", "lazy"])
async def test_the_model_can_load_a_listed_skill_at_once(rig, resources, discovery):
    await rig.start(resources=resources, tools={"discovery": discovery, "allow": ["cellar_*"]})
    rig.model.script = [call("loadSkill", {"name": "wine"}), "Which dish?"]
    assert await rig.answer("ann", "A red?") == "Which dish?"
    first, second = (request["messages"] for request in rig.model.requests)
    assert "<description>Pairs wine</description>" in first[0]["content"]
    assert second[0] == first[0]
    assert "Ask first." in second[-1]["content"]


async def test_sighup_reloads_and_tells_the_sessions_in_memory(rig, resources, tmp_path):
    async with serving(rig, resources=resources) as hang_up:
        await rig.answer("gone", "hi")
        await rig.ask("gone", type="delete")
        assert await rig.answer("ann", '/pair "blue cheese"') == "heard Pair blue cheese"
        put(tmp_path, {"templates/pair.md": "Match $1", "skills/beer.md": skill("Pairs beer"), "skills/bad.md": "x"})
        assert (await hang_up("resource_problem"))["path"] == str(tmp_path / "skills/bad.md")
        await rig.event("resources_update", sender_id="ann", skills=["beer", "wine"], templates=["pair"])

        (tmp_path / "templates").rename(tmp_path / "moved")
        assert "resources.templates" in (await hang_up("resources_not_reloaded"))["error"]
        assert await rig.answer("ann", "/pair fish") == "heard Pair blue cheese|Match fish"
        assert "Pairs beer" in rig.model.requests[-1]["messages"][0]["content"]
        await until(lambda: sum(event["type"] == "agent_end" for event in rig.events) == 3)
        assert [event["sender_id"] for event in rig.events if event["type"] == "resources_update"] == ["ann"]


async def test_sighup_does_no_harm_with_nothing_configured(rig):
    async with serving(rig) as hang_up:
        await hang_up("nothing_to_reload")
        assert await rig.answer("ann", "/pair fish") == "heard /pair fish"


async def test_the_library_takes_the_same_section(resources):
    async def model(request):
        return {"content": text_of(request.messages[-1].content)}

    async with Agent(model, settings={"resources": resources}) as agent:
        reply = await agent.prompt("/skill:wine for fish")
    assert text_of(reply.content) == '<skill name="wine">\nAsk first.\n</skill>\n\nfor fish'


def test_nothing_is_imported_for_what_is_not_configured():
    script = """
import sys
from natter.runtime.config import Config
from natter.runtime.service import build_catalogue
from natter.runtime import service
service.load_resources(Config().resources, build_catalogue(Config(), None), 1000)
print({"yaml", "pathspec", "natter.tools.workspace.workspace"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


async def test_a_sender_without_tools_is_not_told_of_skills(rig, resources):
    await rig.start(resources=resources)
    for tools, listed in (([], False), (None, True)):
        await rig.ask("ann", type="configure", tools=tools)
        await rig.answer("ann", "/skill:wine for fish")
        assert ("<available_skills>" in rig.model.requests[-1]["messages"][0]["content"]) == listed
        assert "Ask first." in rig.model.requests[-1]["messages"][-1]["content"]


async def test_a_frontend_can_show_the_templates_before_the_first_message(rig, resources, tmp_path):
    put(tmp_path, {"templates/buy.md": skill("Orders wine", "Buy $1", "argument-hint: <wine> [count]")})
    await rig.start(resources=resources)
    assert (await rig.api("state", "ann"))["templates"] == [
        {"name": "buy", "description": "Orders wine", "argument_hint": "<wine> [count]"},
        {"name": "pair", "description": "", "argument_hint": ""},
    ]
