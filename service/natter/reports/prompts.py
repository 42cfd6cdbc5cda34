"""Each version of an agent's prompt and tools, stored once. It lies in the journals' stream, so backups have it."""

import contextlib

import msgspec

from natter.agent.errors import Fenced
from natter.agent.text import timestamp
from natter.bus.jetstream import JetStream
from natter.bus.journal import JetStreamJournal
from natter.conversation.prompts import Prompt
from natter.protocol.subjects import Names, to_token
from natter.session.entries import Custom

_TYPE = "natter.prompt"


async def store_prompt(js: JetStream, names: Names, version: str, prompt: Prompt) -> None:
    """As a journal of one entry, which is split if it is large. Raises `StorageError`."""
    journal = _journal(js, names, version)
    await journal.open()
    if not journal.position:
        with contextlib.suppress(Fenced):  # another replica was quicker
            await journal.append([Custom(version, None, timestamp(), _TYPE, prompt)])


async def read_prompt(js: JetStream, names: Names, version: str) -> Prompt | None:
    journal = _journal(js, names, version)
    await journal.open()
    found = [item async for _, items in journal.read() for item in items if isinstance(item, Custom)]
    return msgspec.convert(found[0].data, Prompt) if found else None


def _journal(js: JetStream, names: Names, version: str) -> JetStreamJournal:
    """Its subject matches no pattern of sessions or their parts. An imported session may name any version."""
    return JetStreamJournal(js, names, f"{to_token(version[:64])}.prompt")
