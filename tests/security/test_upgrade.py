"""An upgrade of natter alone: NATS still has the permissions that the first release shipped."""

import shutil
import signal
from pathlib import Path

import pytest

from natter import AgentError, Client
from natter.agent.events import ToolApprovalRequested
from natter.agent.settings import to_section
from natter.bus.jetstream import JetStream
from natter.cluster.status import read_status
from natter.protocol.subjects import Names
from natter.runtime.config import Config
from natter.runtime.doctor import check_surroundings
from natter.runtime.store import JetStreamStore
from tests.rig import until
from tests.security.support import SHIPPED, Cellar, connected, replica, shipped_server
from tests.security.test_permissions import MCP, Site

NO_PERMISSION = "no permission for the stream NATTER_INDEX"


async def test_it_serves_what_it_served_and_says_what_the_rest_needs(monkeypatch, scripted):
    monkeypatch.setattr("natter.runtime.service._RECHECK_INDEX_S", 0.2)
    server = shipped_server(monkeypatch)
    shutil.copy(Path(__file__).with_name("service-0.1.0.conf"), server.folder / "service.conf")
    with server:
        login = Site(server, scripted, None).login
        async with (
            connected(login("cellar")) as tools,
            connected(login("backend")) as backend,
            connected(login("natter")) as operator,
            Cellar().serving(tools, "mcp.cellar"),
            Client("ann", backend, timeout_s=30, operator=True) as ann,
            replica(scripted, login("natter"), mcp=MCP, tools={"approval": ["look"]}) as service,
        ):
            async for item in ann.stream("call look wine"):
                if isinstance(item, ToolApprovalRequested):
                    await ann.approve(item.call_id, True)
            assert item.text == "tool said found wine"
            assert len((await ann.history()).entries) == 4

            trip = ann.thread("trip")
            for attempt in (ann.threads, lambda: trip.ask("hello"), lambda: ann.schedule("ring", cron="0 0 1 1 *")):
                with pytest.raises(AgentError, match=NO_PERMISSION):
                    await attempt()
            assert NO_PERMISSION in (await read_status(JetStream(operator), Names())).index.problem
            for needs, fails in (({}, False), ({"operator_approval": ["look"]}, True)):
                config = to_section(
                    {
                        "nats": login("natter") | {"partitions": 2},
                        "tools": needs,
                        "llm": {"base_url": scripted.url, "model": "scripted", "api_key_env": ""},
                    },
                    Config,
                )
                [found] = [one async for one in check_surroundings(config, 10) if one.about == "index"]
                assert NO_PERMISSION in found.detail and bool(found.advice) == fails

            store = JetStreamStore(JetStream(operator), Names())
            assert await store.list() == ["ann"]
            await store.delete("ann")
            assert await store.list() == []

            shutil.copy(SHIPPED / "service.conf", server.folder)
            server.process.send_signal(signal.SIGHUP)
            await until(lambda: not service.index.problem)
            assert (await trip.ask("hello")).text == "heard hello"
