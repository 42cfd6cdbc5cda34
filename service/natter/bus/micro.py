"""A NATS micro service that answers discovery only where natter may reply."""

from collections.abc import Awaitable, Callable
from typing import Any

from nats.aio.msg import Msg
from nats.micro.service import Service, ServiceConfig

from natter.bus.connection import Connection
from natter.protocol.subjects import is_allowed
from natter.version import __version__


class GuardedService(Service):
    """nats-py would answer on any subject that the caller names, with natter's permissions and not the caller's."""

    def __init__(self, connection: Connection, reply_subjects: list[str], **config: Any) -> None:
        super().__init__(connection.client, ServiceConfig(version=__version__, **config))
        self._reply_subjects = reply_subjects

    async def _handle_ping_request(self, msg: Msg) -> None:
        await self._if_allowed(super()._handle_ping_request, msg)

    async def _handle_info_request(self, msg: Msg) -> None:
        await self._if_allowed(super()._handle_info_request, msg)

    async def _handle_stats_request(self, msg: Msg) -> None:
        await self._if_allowed(super()._handle_stats_request, msg)

    async def _if_allowed(self, answer: Callable[[Msg], Awaitable[None]], request: Msg) -> None:
        if is_allowed(request.reply, self._reply_subjects):
            await answer(request)
