"""What a place that keeps sessions has to do."""

from abc import ABC, abstractmethod

from natter.session.journal import Journal as Journal


class Store(ABC):
    @abstractmethod
    def journal(self, session_id: str) -> Journal:
        """The journal of this session, not opened yet."""

    @abstractmethod
    async def list(self) -> list[str]:
        """The IDs of all sessions, sorted."""

    @abstractmethod
    async def delete(self, session_id: str) -> None: ...
