import shutil

import nats
from synadia_ai.agents import Agents, Query, ResponseChunk

from natter.testing import NatsServer
from tests.rig import until
from tests.security.support import SHIPPED, Cellar, connected, replica

USERS = """authorization { users: [
  { user: natter, password: secret, permissions { include "service.conf" } }
  { user: cellar, password: secret, permissions { include "tool-server.conf" } }
  { user: caller, password: secret, permissions { include "synadia-caller.conf" } }
] }"""


async def test_the_shipped_permissions_allow_a_whole_prompt(scripted):
    server = NatsServer(config=USERS)
    shutil.copytree(SHIPPED, server.folder, dirs_exist_ok=True)
    sections = {
        "mcp": [{"name": "cellar", "subject": "mcp.cellar"}],
        "tools": {"approval": ["look"]},
        "synadia": {"enabled": True},
    }

    def login(user):
        return {"url": server.url, "user": user, "password": "secret", "inbox_prefix": f"_INBOX_{user}"}

    with server:
        async with (
            connected(login("cellar")) as connection,
            Cellar().serving(connection, "mcp.cellar"),
            replica(scripted, login("natter"), **sections),
            await nats.connect(server.url, user="caller", password="secret", inbox_prefix="_INBOX.agents") as client,
        ):
            agents, text = Agents(nc=client), ""
            (agent,) = await until(lambda: agents.discover(timeout=0.15))
            async for chunk in agent.prompt("call look wine"):
                if isinstance(chunk, Query):
                    await chunk.reply("yes")
                text += chunk.text if isinstance(chunk, ResponseChunk) else ""
            await agent.status()
            await agents.close()

        assert text == "tool said found wine"
        assert "Violation" not in (server.folder / "nats.log").read_text()
