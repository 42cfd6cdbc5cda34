"""What each replica knows of its tool servers, in a key that expires with the replica."""

import asyncio
import contextlib

import msgspec
from msgspec import Struct

from natter.agent.errors import BusError
from natter.agent.text import cut
from natter.bus.jetstream import JetStream
from natter.protocol.responses import fit
from natter.protocol.subjects import Names
from natter.tools.catalogue import Catalogue

_EVERY_S = 1.0
_MAX_BYTES = 8 << 10  # the heartbeats share the bucket
_PROBLEM_CHARS = 200


class ToolServerStatus(Struct):
    """`tools` counts those on offer. `problem` says why they could not be listed last time."""

    name: str
    tools: int
    problem: str | None


class _Report(Struct):
    servers: list[ToolServerStatus]


async def report_tool_servers(
    js: JetStream, names: Names, replica: str, catalogue: Catalogue, servers: list[str]
) -> None:
    """Runs until it is cancelled."""
    while True:
        problems = {name: cut(problem, _PROBLEM_CHARS) for name, problem in catalogue.problems.items()}
        origins = [tool.server for tool in catalogue.tools]
        report = _Report([ToolServerStatus(name, origins.count(name), problems.get(name)) for name in servers])
        with contextlib.suppress(BusError):
            await js.publish(_key(names, replica), fit(report, min(_MAX_BYTES, js.connection.max_payload)))
        await asyncio.sleep(_EVERY_S)


async def read_tool_servers(js: JetStream, names: Names, replica: str) -> list[ToolServerStatus]:
    stored = await js.last(f"KV_{names.members_bucket}", _key(names, replica))
    try:
        return msgspec.json.decode(stored.data, type=_Report).servers if stored else []
    except msgspec.DecodeError:  # not natter's
        return []


def _key(names: Names, replica: str) -> str:
    return f"$KV.{names.members_bucket}.tools.{replica}"
