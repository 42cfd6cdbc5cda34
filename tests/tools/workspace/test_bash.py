import asyncio
import contextlib
import re
import socket
import uuid

import psutil
import pytest

from natter.agent.messages import text_of
from tests.rig import until


@pytest.fixture(params=["sandboxed", "unsandboxed"])
def make_shell(request, make_desk, monkeypatch, tmp_path):
    if request.param == "sandboxed":
        request.getfixturevalue("bubblewrap")
        return make_desk
    monkeypatch.setenv("PATH", str(tmp_path))
    return lambda **settings: make_desk(allow_unsandboxed=True, **settings)


def sleeper():
    """A command that sleeps, and a function that says whether it is running."""
    name = uuid.uuid4().hex

    def is_running():
        return any((process.info["cmdline"] or [""])[0] == name for process in psutil.process_iter(["cmdline"]))

    return f"(exec -a {name} sleep 100)", is_running


async def test_a_command_works_on_the_senders_files_and_shows_its_exit_code(make_shell):
    desk = make_shell()
    await desk.says("write", path="in", content="wine\n")
    assert await desk.says("bash", command="tr a-z A-Z <in >~/out") == "(no output)\n[Exit code 0]"
    assert await desk.says("read", path="out") == "WINE\n"
    result = await desk.call("bash", command="cat; echo one; echo two >/dev/stderr; printf '\\xff\\0'; exit 3")
    assert text_of(result.content) == "one\ntwo\n\ufffd\ufffd\n[Exit code 3]"
    assert (result.is_error, result.details) == (True, {"exit_code": 3})
    assert "[Exit code 143]" in await desk.fails("bash", command="kill $$")


async def test_output_is_streamed_while_the_command_runs(make_shell):
    desk = make_shell()
    command = "printf 'caf\\xc3'; until [ -e go ]; do sleep 0.01; done; printf '\\xa9'"
    running = asyncio.create_task(desk.says("bash", command=command))
    await until(lambda: desk.updates)
    (desk.home / "go").touch()
    assert await running == "café\n[Exit code 0]"
    assert desk.updates == ["caf", "é"]


async def test_the_services_environment_is_not_passed_on(make_shell, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "classified")
    names = await make_shell().says("bash", command="compgen -e")
    assert set(names.splitlines()[:-1]) <= {"HOME", "LANG", "PATH", "PWD", "SHLVL", "TERM", "_"}


@pytest.mark.parametrize(
    ("settings", "arguments"), [({}, {"timeout_s": 0.2}), ({"bash_timeout_s": 0.2}, {"timeout_s": 99})]
)
async def test_a_command_is_stopped_at_the_shorter_timeout(make_shell, settings, arguments):
    sleep, is_running = sleeper()
    said = await make_shell(**settings).fails("bash", command=f"trap '' TERM; {sleep}; true", **arguments)
    assert said.endswith("[Stopped: timed out after 0.2 s]")
    await until(lambda: not is_running())


async def test_an_abort_kills_the_commands_children_too(make_shell):
    sleep, is_running = sleeper()
    running = asyncio.create_task(make_shell().call("bash", command=f"{sleep} & wait"))
    await until(is_running)
    running.cancel()
    await until(lambda: not is_running())


async def test_a_background_job_neither_delays_nor_outlives_the_command(make_shell):
    sleep, is_running = sleeper()
    assert await make_shell().says("bash", command=f"{sleep} & echo done") == "done\n[Exit code 0]"
    await until(lambda: not is_running())


async def test_long_output_keeps_its_end_and_the_whole_can_be_read(make_shell):
    desk = make_shell()
    said = await desk.says("bash", command="seq 5000")
    assert said.startswith("3001\n")
    path = re.search(r"\n5000\n\[.*2000 of 5000 lines\. All of it is in the file (\S+)\]\n\[Exit code 0\]", said)[1]
    assert (await desk.says("read", path=path)).startswith("1\n2\n")


async def test_only_the_latest_outputs_are_kept(make_shell):
    desk = make_shell(max_result_chars=600)
    for _ in range(12):
        said = await desk.says("bash", command="seq 200")
    assert len(said) <= 600
    assert len(list((desk.home / ".output").iterdir())) == 10


async def test_endless_output_and_endless_files_are_stopped(make_shell):
    desk = make_shell(max_file_bytes=100 << 10)
    assert (await desk.fails("bash", command="yes")).endswith("[Stopped: more than 102400 bytes of output]")
    assert all(len(update) < 9000 for update in desk.updates)
    await desk.fails("bash", command="head -c 200000 /dev/zero >big")
    assert (desk.home / "big").stat().st_size == 100 << 10


async def test_commands_beyond_the_limit_wait_their_turn(make_shell):
    desk = make_shell(max_commands=1)
    await asyncio.gather(*[desk.says("bash", command="mkdir busy && sleep 0.05 && rmdir busy") for _ in range(3)])


async def test_a_command_that_cannot_be_started_gets_the_reason(make_shell):
    desk = make_shell()
    assert "NUL" in await desk.fails("bash", command="echo \0")
    assert "too long" in await desk.fails("bash", command="#" * (4 << 20))


async def test_without_bubblewrap_nothing_runs(make_desk, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    desk = make_desk()
    assert "bubblewrap is not installed" in await desk.fails("bash", command="touch ran")
    assert not (desk.home / "ran").exists()


async def test_a_bubblewrap_that_cannot_make_namespaces_is_reported(make_desk, monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "No permissions to create new namespace" in await make_desk().fails("bash", command="true")


@pytest.mark.usefixtures("bubblewrap")
class TestSandbox:
    async def test_it_is_used_even_where_the_operator_would_do_without(self, make_desk):
        assert await make_desk(allow_unsandboxed=True).says("bash", command="pwd") == "/workspace\n[Exit code 0]"

    async def test_other_files_and_other_senders_are_out_of_sight(self, desk):
        await desk.says("write", path="mine", content="x")
        command = f"test ! -e {desk.secret} -a ! -e {desk.home} -a ! -w /usr -a ! -w / -a -w /tmp && ls -A"
        assert await desk.says("bash", sender="bob", command=command) == "(no output)\n[Exit code 0]"

    async def test_commands_have_no_privileges(self, desk):
        assert re.match(r"CapEff:\s+0+\n", await desk.says("bash", command="grep CapEff /proc/self/status"))

    async def test_there_is_no_network(self, desk):
        with socket.create_server(("127.0.0.1", 0)) as server:
            assert "refused" in await desk.fails("bash", command=f"echo >/dev/tcp/127.0.0.1/{server.getsockname()[1]}")

    async def test_a_process_that_leaves_the_group_dies_all_the_same(self, desk):
        sleep, is_running = sleeper()
        running = asyncio.create_task(desk.call("bash", command=f"setsid bash -c '{sleep}' & wait"))
        await until(is_running)
        running.cancel()
        await until(lambda: not is_running())

    async def test_the_file_tools_stay_inside_while_a_command_swaps_links(self, desk):
        swap = f"""while :; do
            mkdir -p real; echo harmless >real/secret.txt; mv -T real d; rm -rf d; ln -sT {desk.secret.parent} d; rm d
            echo harmless >new; mv -T new f; ln -sT {desk.secret} new; mv -T new f
        done 2>/dev/null"""
        swapping, seen, rounds = asyncio.create_task(desk.call("bash", command=swap)), set(), 0
        async with asyncio.timeout(60):
            while rounds < 100 or not {"harmless\n", "Leads outside the folder"} <= seen:
                rounds += 1
                for path in ("d/secret.txt", "f"):
                    seen.add(text_of((await desk.call("read", path=path)).content).rpartition(": ")[2])
                    await desk.call("edit", path=path, old_text="s", new_text="z")
                await desk.call("write", path="f", content="harmless\n")
        swapping.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await swapping
        assert "classified" not in seen
        assert desk.secret.read_text() == "classified"
