"""The way in for commands that free something when the inbox cannot take them: core NATS, to the partition's owner.

Nothing is stored on the way, so a caller who gets no reply sends the command again under the same ID.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from nats.aio.msg import Msg

from natter.agent.errors import AgentError, BusError, NotSent, UnreadableSession
from natter.agent.text import new_id
from natter.bus.inbox import DirectDelivery, InputBudget
from natter.bus.journal import JetStreamJournal
from natter.bus.storage import STORAGE_FULL
from natter.cluster.router import trace_headers
from natter.protocol.inputs import Abort, Approve, Clear, Delete, Input
from natter.protocol.parser import REPLY_TO_HEADER
from natter.protocol.subjects import check_native, from_token, partition_of, to_token
from natter.runtime.actors import Actors
from natter.runtime.replica import Replica
from natter.runtime.store import JetStreamStore
from natter.session.session import Session

_COMMAND_BYTES = 64 << 10
_HELD_BYTES = 16 << 20
_OWNER_WAIT_S = 3.0


def may_go_direct(body: Input, data: bytes) -> bool:
    """Only small commands that free something, from someone who may send them."""
    frees = isinstance(body.command, Abort | Approve | Clear | Delete)
    return frees and not body.error and len(data) <= _COMMAND_BYTES


class Direct:
    """Every replica hears each direct command, and the one that serves the sender's partition takes it."""

    def __init__(self, replica: Replica, sessions: Actors) -> None:
        self._replica, self._sessions = replica, sessions
        self._budget = InputBudget(_HELD_BYTES)  # of their own, since the other is full just when they are needed

    async def start(self) -> None:
        """Listens until the connection closes."""
        await self._replica.js.connection.subscribe(self._replica.names.direct("*", "*"), self._on_message)

    async def send(self, token: str, data: bytes, headers: dict[str, str]) -> None:
        """Passes on a sender's own command. Raises `AgentError` if it certainly reaches no owner."""
        replica, partition = self._replica, partition_of(token, self._replica.inbox.partitions)
        ownership, connection, subject = replica.ownership, replica.js.connection, replica.names.direct("chat", token)
        if ownership.serves(partition):
            await self._take("chat", token, data, headers)
            return
        owners = {claim.replica for claim in ownership.claims if claim.partition == partition}
        if not replica.storage.is_full and owners.isdisjoint(ownership.members.serving):
            raise AgentError("busy", "the inbox is full, and no replica serves this sender at the moment")
        try:
            connection.publish(subject, data, headers=headers)
            await connection.flush()
            connection.check_permission(subject)
        except NotSent as error:
            raise AgentError("busy", f"the inbox did not take the command, and it was not passed on: {error}") from None

    async def erase_if_unserved(self, sender_id: str, command_id: str) -> bool:
        """For a `delete` that was sent on. With no room for a heartbeat, nobody takes a dead replica's partitions."""
        replica, token = self._replica, to_token(sender_id)
        await asyncio.sleep(_OWNER_WAIT_S)
        if replica.ownership.members.alive or replica.ownership.serves(partition_of(token, replica.inbox.partitions)):
            return False
        with contextlib.suppress(UnreadableSession):
            session = await Session.load(sender_id, JetStreamJournal(replica.js, replica.names, token))
            if session.state.header is None or (command_id and session.has_reply(command_id)):
                raise AgentError("busy", f"{STORAGE_FULL}, and this sender has nothing left to delete")
        await JetStreamStore(replica.js, replica.names).erase(token)
        return True

    async def _on_message(self, message: Msg) -> None:
        channel, token = message.subject.split(".")[-2:]
        with contextlib.suppress(AgentError, BusError, ValueError):
            if channel in ("chat", "control") and to_token(from_token(token)) == token:
                await self._take(channel, token, message.data, message.headers or {})

    async def _take(self, channel: str, token: str, data: bytes, given: Mapping[str, str]) -> None:
        replica, sender_id = self._replica, from_token(token)
        partition, reply_to = partition_of(token, replica.inbox.partitions), given.get(REPLY_TO_HEADER)
        if not replica.ownership.serves(partition):
            return
        if channel == "chat":
            check_native(sender_id)
        body = replica.parser.read(data, sender_id, from_operator=channel == "control", reply_to=reply_to)
        if not may_go_direct(body, data):
            return
        end = (await replica.js.info(replica.names.inbox_stream)).state.last_seq
        if not (self._budget.has_room.is_set() and replica.ownership.serves(partition)):
            raise AgentError("busy", "the inbox is full, and the command cannot be taken at the moment")
        subject = replica.names.control(token) if channel == "control" else replica.names.chat(token)
        headers = trace_headers(given) | ({REPLY_TO_HEADER: reply_to} if reply_to else {})
        arrived, origin = self._sessions.latest_arrival(partition), (new_id(), time.time_ns())
        self._sessions.deliver(
            DirectDelivery(subject, data, headers, partition, end + 1, arrived, "", self._budget, origin=origin)
        )
