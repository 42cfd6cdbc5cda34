import asyncio
import os
import re
import signal
import sys

import psutil
import pytest

from natter.agent.errors import ConfigError
from natter.demo.stack import real_model
from natter.testing import ScriptedModel, say
from tests.cli.program import natter


async def children_once_started(demo):
    await demo.shows("Try:")
    children = psutil.Process(demo.process.pid).children(recursive=True)
    assert any("serve" in child.cmdline() for child in children)
    return children


def leftovers(children, folder):
    return [child for child in children if child.is_running()] + list(folder.iterdir())


async def test_with_no_input_it_plays_a_conversation_and_leaves_nothing(tmp_path):
    async with natter("demo", TMPDIR=str(tmp_path), NATTER_NATS__PREFIX="elsewhere") as demo:
        children = await children_once_started(demo)
        assert await demo.finish() == 0
    assert "SCRIPTED" in demo.output
    assert 'tool: search_wines {"type": "red", "max_price": 30}' in demo.output
    assert re.search(r"allow reserve .*set aside 2 x \*\*Salt Ladder", demo.output, re.DOTALL)
    assert leftovers(children, tmp_path) == []


async def run_the_frontend_guides_example(nats_url, root):
    source = re.search(r"```python\n(.*?)```", (root / "docs/frontends.md").read_text(), re.DOTALL)[1]
    example = await asyncio.create_subprocess_exec(
        sys.executable, "-c", source, stdout=asyncio.subprocess.PIPE, env=os.environ | {"NATS_URL": nats_url}
    )
    return (await example.communicate())[0].decode()


async def test_the_frontend_guides_example_works_against_the_demo_and_sigterm_leaves_nothing(tmp_path, pytestconfig):
    async with natter("demo", TMPDIR=str(tmp_path)) as demo:
        children = await children_once_started(demo)
        output = await run_the_frontend_guides_example(
            re.search(r"nats://[\d.:]+", demo.output)[0], pytestconfig.rootpath
        )
        demo.process.terminate()
        assert await demo.process.wait() == 128 + signal.SIGTERM
    assert re.search(r"Malbec.*set aside 2 x .*\n\(ok\)\n", output, re.DOTALL)
    assert leftovers(children, tmp_path) == []


async def test_ctrl_c_stops_the_named_models_answer_and_then_the_demo(tmp_path):
    async with (
        ScriptedModel([say("on and " * 5000, pace_s=0.02), "still here"]) as model,
        natter("demo", "--base-url", model.url, "--model", "mine", TMPDIR=str(tmp_path)) as demo,
    ):
        children = await children_once_started(demo)
        demo.type("talk\n")
        await demo.shows("on and")
        os.killpg(demo.process.pid, signal.SIGINT)
        await demo.shows("stopped")
        demo.type("hello?\n/name last\n")
        await demo.shows("name: last")
        os.killpg(demo.process.pid, signal.SIGINT)
        await demo.process.wait()
    assert "The model is mine." in demo.output and "still here" in demo.output
    assert (model.requests[0]["model"], leftovers(children, tmp_path)) == ("mine", [])


async def test_a_hang_up_in_a_terminal_leaves_nothing(tmp_path):
    async with natter("demo", terminal=True, TMPDIR=str(tmp_path)) as demo:
        children = await children_once_started(demo)
        await demo.shows("/help")
        demo.process.send_signal(signal.SIGHUP)
        assert await demo.process.wait() == 128 + signal.SIGHUP
    assert leftovers(children, tmp_path) == []


async def test_a_setting_that_the_service_refuses_is_passed_on(tmp_path):
    async with natter("demo", "--base-url", "no url", TMPDIR=str(tmp_path)) as demo:
        assert await demo.finish() == 2
    assert re.fullmatch(r"natter: the service did not start: .*base_url.*\n", demo.output)
    assert leftovers([], tmp_path) == []


async def test_the_tools_and_the_model_also_run_by_themselves(rig):
    async with (
        natter("demo", "tools", "--nats", rig.nats_url) as tools,
        natter("demo", "model", "--listen", "127.0.0.1:0") as model,
    ):
        await tools.shows("mcp.cellar")
        await model.shows("/v1")
        await rig.start(llm={"base_url": model.output.split()[-1]}, mcp=[{"name": "cellar", "subject": "mcp.cellar"}])
        assert "Amber Attic Furmint" in await rig.answer("ann", "something sweet")
    assert (tools.process.returncode, model.process.returncode) == (0, 0)


@pytest.mark.parametrize(
    ("environment", "model"),
    [
        ({}, None),
        ({"NATTER_LLM__ATTEMPTS": "2"}, None),
        ({"OPENAI_API_KEY": "k"}, "gpt-6-luna"),
        ({"NATTER_LLM__BASE_URL": "u", "OPENAI_API_KEY": "k"}, "default"),
        ({"NATTER_LLM__MODEL": "m", "NATTER_LLM__API": "anthropic"}, "m"),
    ],
)
def test_the_model_is_real_only_if_the_environment_names_one(environment, model):
    assert real_model(environment) == model


def test_another_api_needs_the_models_name():
    with pytest.raises(ConfigError, match="--model"):
        real_model({"NATTER_LLM__API": "anthropic"})
