import asyncio
import contextlib

import pytest

from natter.mcp.bridge import Bridge
from natter.mcp.client import McpServer, McpSettings
from natter.tools.catalogue import Catalogue
from natter.tools.settings import ToolSettings
from tests.rig import until
from tests.tools.support import by_name


@pytest.fixture
async def catalogue(connection, prefix):
    source = McpServer(connection, McpSettings(name="sdk", subject=prefix))
    catalogue = Catalogue(ToolSettings(), sources=[source], list_tools=False)
    await catalogue.start()
    yield catalogue
    await catalogue.aclose()


@pytest.fixture
def bridged(connection, prefix, catalogue):
    @contextlib.asynccontextmanager
    async def bridged(connect, **options):
        running = asyncio.create_task(Bridge(connection, prefix, connect, **options).run(wait_for_server=True))
        try:
            await until(lambda: catalogue.tools, 60)
            yield by_name(catalogue.tools)
        finally:
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running

    return bridged
