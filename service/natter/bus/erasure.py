"""Erases what is kept beside a session's own journal."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from natter.agent.messages import DEFAULT_THREAD
from natter.bus.files import Files
from natter.bus.index import Index, ThreadList
from natter.bus.jetstream import with_retries
from natter.bus.memories import erase_memories
from natter.bus.outbox import Outbox
from natter.protocol.subjects import SessionId, to_token
from natter.session.journal import Deleted

Fence = Callable[[], Awaitable[object]]
"""Awaited before each step: after a freeze, what is there may belong to the sender's next session."""

_NO_FENCE: Fence = functools.partial(asyncio.sleep, 0)


async def erase_sender_data(
    threads: ThreadList, index: Index, token: str, marker: Deleted | None, fence: Fence = _NO_FENCE
) -> None:
    """All but the default thread's journal. `marker` is left behind if there were other threads."""
    js, names = index.js, index.names
    journals = await with_retries(js.subjects, names.journal_stream, names.journal(f"{token}.t.*"))
    await fence()
    if not index.problem:
        # First, so that input which a crash brings back does not start the threads anew.
        await threads.erase(marker if journals or (await threads.read()).deleted else None)
        await index.erase(f"{token}.*")
    for subject in journals:
        await with_retries(js.purge, names.snapshot_stream, names.snapshot(subject.removeprefix(names.journal(""))))
    await fence()
    await with_retries(js.purge, names.journal_stream, names.journal(f"{token}.t.>"))  # helpers' journals too
    await erase_memories(js, names, token, fence)
    await fence()
    await Files(js, names, [], 0).erase(token)
    await fence()
    await Outbox(js, names, "").erase(token)


async def erase_thread_data(index: Index, session: SessionId, fence: Fence = _NO_FENCE) -> None:
    """A thread's helpers, uploads, replies, events, dead letters, approvals and timers."""
    js, names, token = index.js, index.names, to_token(session.sender_id)
    await fence()
    await index.erase(session.tokens)
    await with_retries(js.purge, names.journal_stream, names.journal(session.helper_token(">")))
    if session.thread_id == DEFAULT_THREAD:
        await Files(js, names, [], 0).erase(token, nested=False)
    else:
        await Files(js, names, [], 0).erase(f"{token}/{to_token(session.thread_id)}")
    await fence()
    await Outbox(js, names, "").erase_thread(token, session.named_thread)
