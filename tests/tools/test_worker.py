"""Tools that compute or block."""

import asyncio
import os
import threading
from pathlib import Path

import psutil
import pytest

from natter import tool
from natter.agent.callbacks import Callback
from natter.agent.errors import ToolError
from tests.rig import until


@tool(process=True)
def where(die: bool) -> str:
    """Names its process."""
    if die:
        os._exit(1)
    return f"pid {os.getpid()}."


async def test_a_tool_runs_in_another_process_whose_death_is_an_error():
    with pytest.raises(ToolError, match="without a result"):
        await where.execute({"die": True}, None)
    result = str(await where.execute({"die": False}, None))
    assert "pid " in result and f"pid {os.getpid()}." not in result


@tool(process=True)
def hang(path: str) -> str:
    """Writes down its process, and never returns."""
    Path(path).write_text(str(os.getpid()))
    threading.Event().wait()


async def test_a_cancelled_call_ends_its_process(tmp_path):
    (noted := tmp_path / "pid").touch()
    call = asyncio.create_task(hang.execute({"path": str(noted)}, None))
    await until(noted.read_text)
    call.cancel()
    await until(lambda: not psutil.pid_exists(int(noted.read_text())))


def test_a_function_that_no_other_process_can_find_is_refused():
    with pytest.raises(TypeError, match="top level"):
        tool(lambda: "", name="local", process=True)


async def test_calls_that_block_run_side_by_side():
    meet = Callback(threading.Barrier(40, timeout=20).wait, may_compute=True)
    assert sorted(await asyncio.gather(*(meet() for _ in range(40)))) == list(range(40))
