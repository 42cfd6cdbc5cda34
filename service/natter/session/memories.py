"""The facts that the model keeps about a sender, apart from any one thread, and what a store has to do with them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable

import msgspec
from msgspec import Struct

from natter.agent.errors import AgentError

_FORMAT = 1


class Memory(Struct, frozen=True):
    """A fact about a sender. It is stored, so no field is removed."""

    id: str
    text: str
    created_at: str


class _Record(Struct):
    natter_memories: int
    memories: list[Memory]


Change = Callable[[list[Memory]], list[Memory]]
RECORD_START = b'{"natter_memories":'


class MemoryKeeper(ABC):
    """Holds all of a sender's memories as one value. Methods raise `StorageError`, or `AgentError` if it is damaged."""

    @abstractmethod
    async def read(self, sender_id: str) -> list[Memory]:
        """Oldest first."""

    @abstractmethod
    async def update(self, sender_id: str, change: Change) -> None:
        """Atomic, and leaves no copy of what was there. `change` may be called again, if another writer came first."""

    @abstractmethod
    async def erase(self, sender_id: str) -> None:
        """Needs no room, and works on what cannot be read."""


class ProcessKeeper(MemoryKeeper):
    """Its memories end with the process."""

    def __init__(self) -> None:
        self._senders: dict[str, list[Memory]] = {}

    async def read(self, sender_id: str) -> list[Memory]:
        return list(self._senders.get(sender_id, ()))

    async def update(self, sender_id: str, change: Change) -> None:
        self._senders[sender_id] = change(list(self._senders.get(sender_id, ())))

    async def erase(self, sender_id: str) -> None:
        self._senders.pop(sender_id, None)


def memory_id(text: str) -> str:
    """It follows from the text, so a call that is repeated after a crash stores no second copy."""
    return hashlib.sha256(text.casefold().encode()).hexdigest()[:10]


def encode_memories(memories: list[Memory]) -> bytes:
    return msgspec.json.encode(_Record(_FORMAT, memories))


def decode_memories(data: bytes) -> list[Memory]:
    try:
        record = msgspec.json.decode(data, type=_Record)
    except ValueError as error:
        raise AgentError("internal", f"the memories are damaged ({error}); `forget` with `all` erases them") from None
    if record.natter_memories > _FORMAT:
        raise AgentError("internal", "the memories were written by a newer natter")
    return record.memories
