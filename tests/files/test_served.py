import json
import re

import pytest

from natter import AgentError, ChatModel, Client, File, ModelRequest, Text, ToolCall, ToolMessage, UserMessage, tool
from natter.agent.messages import AssistantMessage, Usage
from natter.testing import call
from tests.faults.audit import journal_items, stored
from tests.files.samples import opened, pdf, photo
from tests.rig import text_of, until

ONE = {"nats": {"partitions": 1}}
MENU = File.from_bytes(pdf("Roast lamb", b"%" + bytes(range(32, 127)) + b"\n"), "menu.pdf")
STOCK = "".join(f"wine {number},{number % 7}\n" for number in range(100_000))


def part(file):
    return {"type": "file", "file": {"filename": file.filename, "file_data": file.url}}


def reading(request):
    """`read JSON` calls the tool for the long file."""
    said = text_of(request["messages"][-1])
    if said.startswith("read "):
        return call("read_attachment", json.loads(said[5:]))
    return said if request["messages"][-1]["role"] == "tool" else "ok"


@tool(read_only=True)
async def fetch(value: str):
    """Fetches a file."""
    data = {"menu.pdf": pdf("Roast lamb"), "bad.pdf": b"%PDF-1.7", "stock.csv": STOCK[:60_000].encode()}
    return File.from_bytes(data[value], value)


async def test_a_long_file_stays_out_of_memory_and_is_read_in_pages_after_a_compaction_and_a_restart(rig, tmp_path):
    rig.model.script = reading
    service = await rig.start(**ONE, compaction={"keep_tokens": 1})
    await rig.answer("ann", "hello")
    assert "tools" not in rig.model.requests[-1]
    (tmp_path / "stock.csv").write_text(STOCK)
    async with Client("ann", rig.nats_url, prefix=rig.prefix) as client:
        await client.ask("Our stock", files=[tmp_path / "stock.csv"])
    shown = text_of(rig.model.requests[-1]["messages"][-1])
    assert '<file name="stock.csv">\nwine 0,0\n' in shown and len(shown) < 11_000
    count, file_id = re.search(r"page 1 of (\d+).* id (\w+)", shown).groups()
    await until(lambda: 0 < service.sessions.size_bytes < 100_000)
    await rig.answer("ann", "thanks")
    assert (await rig.ask("ann", type="compact"))["result"]["compacted"]
    await rig.stop(service)
    await rig.start(**ONE)

    async def read(**arguments):
        return await rig.answer("ann", f"read {json.dumps({'id': file_id} | arguments)}")

    assert (await read(page=int(count))).rstrip().endswith("wine 99999,4")
    assert await read(search="WINE 99999,") == f"page {count}: wine 99999,4"
    assert f"pages 1 to {count}" in await read(page=0)
    assert f"{file_id} (stock.csv)" in await read(id="guess")


async def test_each_model_gets_the_pdf_or_its_text_and_a_bad_file_costs_only_its_message(rig):
    large = File.from_bytes(pdf("Roast lamb") + b"%" * 20_000, "menu.pdf")
    seeing = {"base_url": rig.model.url, "model": "seeing", "provider": "openai", "api_key_env": ""}
    service = await rig.start(**ONE, models={"seeing": seeing})
    assert "Roast lamb" in await rig.answer("ann", [part(large)])
    await rig.ask("ann", type="configure", model="seeing")
    await rig.answer("ann", "again")
    assert rig.model.requests[-1]["messages"][1]["content"] == [part(large)]
    assert "natter-journal" not in json.dumps([rig.model.requests, rig.events, await rig.api("history", "ann")])
    assert {item.format for item in await journal_items(rig.js, rig.names, "ann")} == {1, 2}

    refusal = await rig.ask("ann", [part(File("menu.pdf", "natter-journal:1:1:" + "0" * 32))])
    assert (refusal["kind"], refusal["error"]["message"]) == (
        "refusal",
        "the file 'menu.pdf' is not a base64 `data:` URL",
    )
    service.setup.why_not_upgraded = lambda: "an older replica runs"
    assert (await rig.ask("bob", [part(MENU)]))["error"]["code"] == "busy"
    await rig.ask("ann", type="delete")
    assert len(await stored(rig.js, rig.names.journal_stream, rig.names.journal("ann"))) <= 2


async def test_a_tool_server_returns_files(rig):
    await rig.serve_tools(fetch)
    await rig.start(**ONE)
    assert "Roast lamb" in await rig.answer("ann", "call fetch menu.pdf")
    assert "the file 'bad.pdf' is damaged" in await rig.answer("ann", "call fetch bad.pdf")
    assert "page 1 of 7" in await rig.answer("ann", "call fetch stock.csv")


async def test_the_library_takes_files_and_photos_from_its_user_and_its_tools(new_agent, scripted):
    agent = new_agent(tools=[fetch])
    with pytest.raises(AgentError, match=r"'empty\.md' is empty"):
        await agent.prompt([File.from_bytes(b"", "empty.md")])
    assert "Roast lamb" in (await agent.prompt([Text("Tonight:"), MENU])).text
    await agent.prompt([File.from_bytes(photo((3000, 1000)), "label.jpg")])
    assert opened(scripted.requests[-1]["messages"][-1]["content"][0]["image_url"]["url"]).size == (2000, 667)

    file_id = re.search(r"the id (\w+)", (await agent.prompt("call fetch stock.csv")).text)[1]
    scripted.script = reading
    assert (await agent.prompt(f'read {{"id": "{file_id}", "page": 2}}')).text.startswith("[Page 2 of 7")


@pytest.mark.parametrize(
    ("api", "block"),
    [
        ("openai", {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBE"}}),
        ("responses", {"type": "input_file", "filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBE"}),
        ("anthropic", {"title": "a", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}}),
    ],
)
@pytest.mark.parametrize("base_url", [None, "http://127.0.0.1:1/v1"], ids=["its own", "another"])
async def test_each_api_has_its_form_of_a_pdf(api, block, base_url):
    file = File("a", "data:application/pdf;base64,JVBE", "Roast lamb", "id", 1)
    asked = AssistantMessage([ToolCall("c", "fetch", {})], "tool_use", Usage())
    request = ModelRequest(
        "", [UserMessage([file]), asked, ToolMessage("c", "fetch", [file]), UserMessage([Text("?")])]
    )
    async with ChatModel("m", api=api, base_url=base_url) as model:
        body = model._configured.api.body(request, {}).decode()
    written = json.dumps(block, separators=(",", ":"))[1:-1]
    assert (body.count(written), body.count("Roast lamb")) == ((0, 2) if base_url else (2, 0))
