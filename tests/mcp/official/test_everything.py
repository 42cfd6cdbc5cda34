"""MCP's reference server, as it is published, between the service and its users."""

import asyncio
import contextlib
import json
import os
import subprocess

import pytest

from natter.mcp.launch import bridge_for
from natter.mcp.servers import Server
from natter.testing import call
from natter.testing.nats_server import free_port
from tests.rig import text_of, until

PATHS = {"sse": "sse", "streamableHttp": "mcp"}


def model(request):
    last = request["messages"][-1]
    if last["role"] == "user" and text_of(last).startswith("call "):
        _, name, arguments = text_of(last).split(" ", 2)
        return call(name, json.loads(arguments))
    return text_of(last)


@pytest.fixture(params=["stdio", "streamableHttp", "sse"])
async def start(request, rig, official, tmp_path):
    command, port, subject = [*official("mcp-server-everything"), request.param], free_port(), f"mcp.{rig.prefix}"
    async with contextlib.AsyncExitStack() as stack:
        server = Server(command=command)
        if request.param in PATHS:
            process = subprocess.Popen(command, env=os.environ | {"PORT": str(port)}, stdout=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            server = Server(url=f"http://127.0.0.1:{port}/{PATHS[request.param]}")
        bridge = asyncio.create_task(bridge_for(rig.connection, subject, server, tmp_path).run(wait_for_server=True))
        stack.push_async_callback(asyncio.wait, [bridge])
        stack.callback(bridge.cancel)
        rig.model.script = model

        async def start():
            service = await rig.start(mcp=[{"name": "all", "subject": subject}], nats={"partitions": 1})
            wanted = {"trigger-elicitation-request", "all_read_resource"}
            await until(lambda: wanted <= {tool.name for tool in service.catalogue.tools}, 60)
            return service

        yield start


async def question(rig, sender, tool):
    return await rig.event("tool_call_waiting", sender_id=sender, tool_name=tool, waits_for="input")


async def test_tools_instructions_resources_prompts_questions_and_tasks(rig, start):
    service = await start()
    assert "is 5" in await rig.answer("ann", 'call get-sum {"a": 2, "b": 3}')
    assert "Everything Server" in text_of(rig.model.requests[0]["messages"][0])
    weather = await rig.answer("ann", 'call get-structured-content {"location": "Chicago"}')
    assert "temperature" in weather and "output schema" not in weather

    listed = await rig.answer("ann", "call all_list_resources {}")
    assert "demo://resource/static/document/features.md" in listed and "text/{resourceId} (a template)" in listed
    assert "Resource 7" in await rig.answer("ann", 'call all_read_resource {"uri": "demo://resource/dynamic/text/7"}')

    hints = {one["name"]: one["argument_hint"] for one in (await rig.api("state", "ann"))["templates"]}
    assert hints["args-prompt"] == "<city> [state]"
    assert await rig.answer("ann", '/args-prompt "San Jose" New Mexico') == "What's weather in San Jose, New Mexico?"
    assert "Resource 3" in await rig.answer("ann", "/all:resource-prompt Text 3")

    sent = rig.send("ann", "call trigger-elicitation-request {}")
    asked = await question(rig, "ann", "trigger-elicitation-request")
    other = rig.send("bob", "call trigger-elicitation-request {}")
    also = await question(rig, "bob", "trigger-elicitation-request")
    task = rig.send("eve", 'call simulate-research-query {"topic": "python", "ambiguous": true}')
    await rig.event("tool_call_waiting", sender_id="eve")
    await until(rig.inbox_is_empty)
    await rig.crash(service, forget=True)
    await start()

    async def answer(event, **content):
        filled = {"action": "accept", "content": content}
        assert not (await rig.ask(event["sender_id"], type="resolve", call_id=event["call_id"], content=filled)).get(
            "error"
        )

    await answer(also, name="Bob")
    await answer(asked, name="Ann")
    assert "Name: Ann" in text_of(await rig.reply(sent)) and "Name: Bob" in text_of(await rig.reply(other))
    await answer(await question(rig, "eve", "simulate-research-query"), interpretation="snake")
    assert "Research Report: python (snake)" in text_of(await rig.reply(task))

    sent = rig.send("ann", 'call trigger-url-elicitation {"url": "https://pay.example/7"}')
    link = await question(rig, "ann", "trigger-url-elicitation")
    assert link["question"]["url"] == "https://pay.example/7"
    await answer(link)
    assert "completed" in text_of(await rig.reply(sent))
