import pytest

from natter import Agent
from natter.agent.messages import text_of
from natter.testing import call
from natter.tools.workspace.folder import folder_name
from tests.rig import until


async def test_there_are_no_workspace_tools_by_default(rig):
    await rig.start()
    await rig.answer("ann", "hi")
    assert not rig.model.requests[0].get("tools")


async def test_delete_erases_that_senders_workspace(rig, tmp_path):
    await rig.start(workspace={"root": str(tmp_path)})
    rig.model.script = [call("write", {"path": "notes/a.txt", "content": "mine"}), "done"] * 2
    for sender in ("ann@example.com", "bob"):
        await rig.answer(sender, "write it down")
    assert (tmp_path / folder_name("ann@example.com") / "notes/a.txt").read_text() == "mine"
    assert (await rig.ask("ann@example.com", type="delete"))["status"] == "ok"
    assert [path.name for path in tmp_path.iterdir()] == [folder_name("bob")]


@pytest.mark.usefixtures("bubblewrap")
async def test_delete_stops_a_command_that_is_still_writing(rig, tmp_path):
    await rig.start(workspace={"root": str(tmp_path)})
    rig.model.script = [call("bash", {"command": "echo begun; while :; do : >$((RANDOM % 50)); done"}), "next"]
    asked = rig.send("ann", "go")
    await until(lambda: any(delta.get("message") == "begun\n" for delta in rig.deltas))
    assert (await rig.ask("ann", type="delete"))["status"] == "ok"
    assert (await rig.reply(asked))["status"] == "aborted"
    assert list(tmp_path.iterdir()) == []
    assert await rig.answer("ann", "again") == "next"


@pytest.mark.parametrize("tools", [{}, {"max_result_chars": 2000}, {"max_result_chars": 100_000}])
async def test_the_notice_of_a_cut_reaches_the_model(tmp_path, tools):
    (tmp_path / folder_name("default")).mkdir()
    (tmp_path / folder_name("default") / "big").write_text(("x" * 99 + "\n") * 1000)

    async def model(request):
        if len(request.messages) > 1:
            return {"content": text_of(request.messages[-1].content)}
        return {"content": [{"type": "tool_call", "id": "1", "name": "read", "arguments": {"path": "big"}}]}

    async with Agent(model, settings={"workspace": {"root": str(tmp_path)}, "tools": tools}) as agent:
        seen = text_of((await agent.prompt("read it")).content)
    lines = seen.count("x\n")
    assert lines == {2000: 15, None: 495, 100_000: 512}[tools.get("max_result_chars")]
    assert seen.endswith(f"For the rest, use offset={lines + 1}.]")


async def test_delete_in_the_library_erases_the_workspace_too(new_agent, scripted, tmp_path):
    scripted.script = [call("write", {"path": "a.txt", "content": "mine"}), "done"]
    agent = new_agent(settings={"workspace": {"root": str(tmp_path)}})
    await agent.prompt("write it down")
    assert list(tmp_path.iterdir())

    await agent.command("delete")

    assert not list(tmp_path.iterdir())
