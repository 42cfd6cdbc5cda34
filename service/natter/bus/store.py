"""The service's sessions, as a `Store`."""

from natter.bus.jetstream import JetStream
from natter.bus.journal import JetStreamJournal
from natter.bus.subjects import Names, from_token, to_token
from natter.session.notes import Deleted
from natter.session.store import Journal, Store


class JetStreamStore(Store):
    def __init__(self, js: JetStream, names: Names) -> None:
        self._js, self._names = js, names

    def journal(self, session_id: str) -> Journal:
        return JetStreamJournal(self._js, self._names, to_token(session_id))

    async def list(self) -> list[str]:
        subjects = await self._js.subjects(self._names.journal_stream, self._names.journal("*"))
        return sorted(from_token(subject.rpartition(".")[2]) for subject in subjects)

    async def delete(self, session_id: str) -> None:
        journal = self.journal(session_id)
        await journal.open()
        await journal.erase(Deleted(0, 0))
