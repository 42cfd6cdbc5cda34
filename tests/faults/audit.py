"""Counts broken promises in what the streams hold after a run."""

import asyncio
import collections
import itertools
import json
import sys

from natter.bus.jetstream import with_retries
from natter.bus.journal import JetStreamJournal
from natter.protocol.subjects import SessionId, to_token
from natter.session.entries import Entry, MessageEntry
from natter.session.journal import Replied


async def stored(js, stream, subject):
    messages = []
    while message := await with_retries(js.next, stream, subject, messages[-1].seq if messages else 0):
        messages.append(message)
    return messages


async def stored_replies(js, names, sender):
    return [json.loads(one.data) for one in await stored(js, names.outbox_stream, names.reply(to_token(sender)))]


async def journal_items(js, names, sender, thread="default"):
    journal = JetStreamJournal(js, names, SessionId(sender, thread).token)
    await journal.open()
    return [item async for _, items in journal.read() for item in items]


def is_turned_away(reply):
    """Refused at once for lack of room, which is the promised answer to a flood and to a full store."""
    return reply.get("kind") == "refusal" and reply["error"]["code"] in ("busy", "rate_limited")


def one_for_each(replies, copies):
    """A refusal uses no ID up, so each further copy of an input, sent for want of a receipt, may get one of its own."""
    left = collections.Counter(input_id for reply in replies for input_id in reply["in_reply_to"])
    spare, kept = {input_id: copies.get(input_id, 1) - 1 for input_id in left}, []
    for reply in replies:
        [input_id] = reply["in_reply_to"] if reply.get("kind") == "refusal" else [None]
        if input_id and left[input_id] > 1 and spare[input_id] > 0:
            left[input_id] -= 1
            spare[input_id] -= 1
        else:
            kept.append(reply)
    return kept


def count_replies(sent, replies):
    """`sent` has one sender's IDs in order, and `replies` that sender's part of the outbox."""
    named = [input_id for reply in replies for input_id in reply["in_reply_to"]]
    replies = [reply for reply in replies if not is_turned_away(reply)]
    places = [sent.index(input_id) for input_id in dict.fromkeys(one for r in replies for one in r["in_reply_to"])]
    return {
        "lost": len(set(sent) - set(named)),
        "doubled": repeats(named),
        "out of order": sum(earlier > later for earlier, later in itertools.pairwise(places)),
        "error replies": sum(reply["status"] != "ok" for reply in replies),
    }


def count_forks(items):
    """A session that nobody navigates is one line, in which each message is heard once and answered once."""
    entries = [item for item in items if isinstance(item, Entry)]
    heard = [entry.message_id for entry in entries if isinstance(entry, MessageEntry) and entry.message_id]
    replies = [item.reply for item in items if isinstance(item, Replied)]
    answered = [one for reply in replies for one in ([reply.id] if reply.kind == "refusal" else reply.in_reply_to)]
    astray = sum(child.parent_id != parent.id for parent, child in itertools.pairwise(entries))
    return astray + repeats(heard) + repeats(answered)


def repeats(values):
    return sum(count - 1 for count in collections.Counter(values).values())


def misanswered(sent, replies):
    """The replies of each input that has not exactly one."""
    by_input = {input_id: [] for input_id in sent}
    for reply in replies:
        for input_id in reply["in_reply_to"]:
            by_input.setdefault(input_id, []).append(reply)
    return {input_id: named for input_id, named in by_input.items() if len(named) != 1}


def reported(counts, whose, evidence):
    """Prints what is broken, since the streams are gone when the run has ended."""
    if broken := {promise: count for promise, count in counts.items() if count}:
        print(f"{whose}: {broken}: {evidence}", file=sys.stderr, flush=True)
    return counts


async def audit(js, names, sent, effects, copies=None):
    """`sent` maps each sender to its IDs. `effects` has a value for each run of a tool with side effects."""
    counts = collections.Counter({"repeated side effects": repeats(effects)})

    unchecked = iter(sent.items())

    async def check():
        for sender, ids in unchecked:
            replies = one_for_each(await stored_replies(js, names, sender), copies or {})
            counts.update(reported(count_replies(ids, replies), sender, misanswered(ids, replies)))
            counts.update({"journal forks": count_forks(await journal_items(js, names, sender))})

    await asyncio.gather(*(check() for _ in range(50)))
    return counts
