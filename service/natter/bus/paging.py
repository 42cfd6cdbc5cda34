"""Reads a stream from its end, though NATS reads only forwards."""

from natter.bus.jetstream import JetStream, StoredMessage, with_retries


async def newest(js: JetStream, stream: str, pattern: str, before: int | None, count: int) -> list[StoredMessage]:
    """The last matching messages `before` a sequence, newest first.

    Stretches widen while they hold too few, and are halved if they hold too many.
    """
    state = (await with_retries(js.info, stream)).state
    floor, end = max(state.first_seq - 1, 0), state.last_seq if before is None else min(before - 1, state.last_seq)
    found: list[StoredMessage] = []
    width, too_far = count, None
    while end > floor and (wanted := count - len(found)) > 0:
        start = max(floor, end - width) if too_far is None else (too_far + end) // 2
        stretch: list[StoredMessage] = []
        while len(stretch) <= wanted + count:
            after = stretch[-1].seq if stretch else start
            stored = await with_retries(js.next, stream, pattern, after) if after < end else None
            if not stored or stored.seq > end:
                found, end, width = found + stretch[::-1], start, width * 2
                too_far = too_far if too_far is not None and too_far < end else None
                break
            stretch.append(stored)
        else:
            too_far = stretch[count - 1].seq  # more than are wanted lie past it
    return found[:count]
