import asyncio
import json
import re
from pathlib import Path

from natter.testing import say
from natter.testing.nats_server import free_port
from tests.deploy.image import process_one
from tests.deploy.programs import ROOT, answers, run
from tests.rig import text_of, until


def test_every_package_is_the_pinned_one_and_the_extras_are_there(image):
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.M))

    listed = json.loads(run(*image.command("list", "--format", "json", "--no-cache-dir", entrypoint=["pip"])))

    installed = {re.sub(r"[_.]", "-", one["name"].lower()): one["version"] for one in listed}
    assert {name for name in installed if installed[name] != pins.get(name)} <= {"natter", "pip", "setuptools"}
    assert {"litestar", "mcp", "opentelemetry-sdk"} <= installed.keys() and "pytest" not in installed
    assert "NATTER_HTTP__LISTEN=0.0.0.0:9464" in image.config["Env"]
    assert not (image.files / "src").exists()


async def test_it_is_process_1_on_a_read_only_root_and_finishes_its_answer_on_sigterm(image, rig, start):
    listen, release = f"127.0.0.1:{free_port()}", asyncio.Event()

    async def slowly(request):
        await release.wait()
        return say("just in time")

    async def is_draining():
        return not await answers(f"http://{listen}/readyz")

    rig.model.script = slowly
    nats = {"NATTER_NATS__URL": rig.nats_url, "NATTER_NATS__PREFIX": rig.prefix}
    model = {"NATTER_LLM__BASE_URL": rig.model.url, "NATTER_LLM__MODEL": "scripted"}
    container = start(*image.command(NATTER_HTTP__LISTEN=listen, **nats, **model))
    await until(lambda: answers(f"http://{listen}/readyz"), 60)
    natter = process_one(container)
    status, mounts = (Path(f"/proc/{natter.pid}", name).read_text() for name in ("status", "mounts"))
    assert natter.name() == "natter" and re.search(r"^NSpid:.*\t1$", status, re.M)
    assert natter.uids().effective == 10001 and re.search(r"^CapEff:\t0+$", status, re.M)
    assert re.search(r"^\S+ / \S+ ro\b", mounts, re.M)
    message_id = rig.send("ann", "hi")
    await until(lambda: rig.model.requests)

    natter.terminate()
    await until(is_draining)
    release.set()

    assert text_of(await rig.reply(message_id)) == "just in time"
    assert await asyncio.to_thread(container.wait, 30) == 0
