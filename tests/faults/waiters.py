"""The part of the chaos traffic that uses threads, calls that wait, timers and helpers, and its audit."""

import asyncio
import collections
import random
import time

from natter import Deferred, ToolContext
from natter.agent.messages import text_of
from natter.agent.state import ApprovalDecided, ResultDelivered
from natter.agent.text import timestamp
from natter.bus.index import Index, ThreadList
from natter.bus.journal import JetStreamJournal
from natter.protocol.subjects import SessionId
from natter.session.session import Session
from tests.faults.audit import (
    count_forks,
    is_turned_away,
    journal_items,
    misanswered,
    one_for_each,
    repeats,
    reported,
    stored_replies,
)
from tests.faults.fleet import PATIENCE_S

EPISODES = ("late_result", "race", "approval", "schedule", "helper")
_THREADS = ("default", "first", "second")
_SOON_S = 1.0


class Waiters:
    """Senders who go through one episode after another in each of their threads."""

    def __init__(self, rig, traffic, seed, count):
        self.senders, self.episodes = [f"waiter{number}" for number in range(count)], collections.Counter()
        self.sent = collections.defaultdict(list)
        self._rig, self._traffic, self._seed, self._index = rig, traffic, seed, Index(rig.js, rig.names)
        self._calls, self._firsts, self._schedules = {}, {}, collections.defaultdict(set)

    @property
    def tools(self):
        async def ticket(value: str, context: ToolContext):
            self._traffic.effects.append(value)
            self._calls[value] = context.call_id
            return Deferred("It is open.", timeout_s=_SOON_S if value.endswith("-soon") else None)

        async def refund(value: str):
            self._traffic.effects.append(value)
            return value

        return [ticket, refund]

    async def flow(self, faults):
        """Until the faults are over, and each thread has had every kind of episode."""

        async def live(session):
            rng = random.Random(f"{self._seed} {session}")
            while True:
                for episode in rng.sample(EPISODES, len(EPISODES)):
                    await asyncio.wait([faults], timeout=rng.uniform(0, 2))
                    self.episodes[episode] += 1
                    await getattr(self, episode)(session, f"w{self.episodes.total()}", rng)
                if faults.done():
                    return

        await asyncio.gather(*(live(SessionId(sender, thread)) for sender in self.senders for thread in _THREADS))

    async def late_result(self, session, value, rng, delay_s=0):
        """Two results come, at times after a message that leaves the call open."""
        asked = await self._send(session, content=f"ticket {value}")
        if call_id := await self._unless_answered(asked, lambda: asyncio.sleep(0, self._calls.get(value))):
            await asyncio.sleep(delay_s)
            await self._settle_twice(session, rng, call_id, "resolve", {"content": "first"}, {"content": "second"})
        await self._traffic.answer_to(asked, 0.1)

    async def race(self, session, value, rng):
        """The results come about when the wait expires."""
        await self.late_result(session, f"{value}-soon", rng, _SOON_S + rng.uniform(-0.2, 0.2))

    async def approval(self, session, value, rng):
        """An operator finds the call in the list, decides, and then decides the other way."""

        async def listed():
            found = [one async for one in self._index.approvals(session.sender_id) if one.arguments["value"] == value]
            return found and found[0].call_id

        asked, is_approved = await self._send(session, content=f"refund {value}"), rng.random() < 0.5
        if call_id := await self._unless_answered(asked, listed):
            decisions = {"approved": is_approved}, {"approved": not is_approved}
            await self._settle_twice(session, rng, call_id, "approve", *decisions)
            if not is_approved:
                self._traffic.forbidden.add(value)
        await self._traffic.answer_to(asked, 0.1)

    async def schedule(self, session, value, rng):
        at = timestamp(time.time() + rng.uniform(0, 2 * _SOON_S))
        sent = await self._send(session, type="schedule", schedule_id=value, content=f"buy {value}", at=at)
        self._schedules[session.sender_id].add((sent, value))
        await self._traffic.answer_to(sent, 0.1)

    async def helper(self, session, value, rng):
        """A helper buys something, at times while the sender writes again."""
        asked = await self._send(session, content=f"delegate buy {value}")
        if rng.random() < 0.5:
            await asyncio.sleep(rng.uniform(0, 0.5))
            await self._send(session, content="chat meanwhile")
        await self._traffic.answer_to(asked, 0.1)

    async def audit(self):
        """Counts broken promises, once all that was set going has had time to end."""
        counts, deadline = collections.Counter(), time.monotonic() + PATIENCE_S
        for sender in self.senders:
            for session in (SessionId(sender, thread) for thread in _THREADS):
                while (unfinished := await self._unfinished(session)) and time.monotonic() < deadline:
                    await asyncio.sleep(0.2)
                counts.update(reported({"threads left waiting": bool(unfinished)}, session, unfinished))
            replies = one_for_each(await stored_replies(self._rig.js, self._rig.names, sender), self._traffic.copies)
            broken = count_unasked(self.sent[sender], self._schedules[sender], replies)
            counts.update(reported(broken, sender, misanswered(self.sent[sender], replies)))
            accepted = {one for reply in replies if reply["status"] == "ok" for one in reply["in_reply_to"]}
            firsts = {call_id: first for call_id, (sent, first) in self._firsts.items() if sent in accepted}
            for thread in _THREADS:
                items = await journal_items(self._rig.js, self._rig.names, sender, thread)
                counts.update(count_settled(items, firsts) | {"journal forks": count_forks(items)})
            counts.update({"index astray": await self._count_astray(sender)})
        return counts

    async def _send(self, session, **fields):
        sent = await self._traffic.publish(session.sender_id, fields | {"thread_id": session.thread_id})
        self.sent[session.sender_id].append(sent)
        return sent

    async def _settle_twice(self, session, rng, call_id, command, first, second):
        if rng.random() < 0.5:
            await self._send(session, content="chat meanwhile")
        self._firsts[call_id] = await self._send(session, type=command, call_id=call_id, **first), *first.values()
        await self._send(session, type=command, call_id=call_id, **second)

    async def _unless_answered(self, asked, find):
        """A message that is turned away, or whose call a crash cut short, has no call that waits.

        Behind a backlog a call can take minutes to begin. If it is given up on, nobody settles it.
        """
        deadline = time.monotonic() + 15 * PATIENCE_S
        while time.monotonic() < deadline:
            was_answered = asked in self._traffic.answered  # read first: a call may be left open during `find`
            if (found := await find()) or was_answered:
                return found
            await asyncio.sleep(0.2)
        return None

    async def _unfinished(self, session):
        journal = JetStreamJournal(self._rig.js, self._rig.names, session.token)
        state = (await Session.load(session.sender_id, journal)).state
        return (state.run or state.may_wait or state.owed) and (state.run, state.waits, state.helpers, state.owed)

    async def _count_astray(self, sender):
        threads = await ThreadList(self._index, sender).all()
        at_rest = {one.thread_id for one in threads if not (one.running or one.waiting)}
        return len(at_rest ^ set(_THREADS[1:])) + len([one async for one in self._index.approvals(sender)])


def count_unasked(sent, schedules, replies):
    """For one sender. `schedules` has the ID of each `schedule` command, with that of its schedule."""
    named = [input_id for reply in replies for input_id in reply["in_reply_to"]]
    accepted = {input_id for reply in replies if reply["status"] == "ok" for input_id in reply["in_reply_to"]}
    causes = [reply["cause"]["id"] for reply in replies if reply.get("cause")]
    failed = [reply for reply in replies if reply["status"] != "ok" and not is_turned_away(reply)]
    return {
        "lost": len(set(sent) - set(named)),
        "doubled": repeats(named),
        "error replies": sum(reply.get("error", {}).get("code") != "not_found" for reply in failed),  # settled already
        "schedules lost": len({schedule for command, schedule in schedules if command in accepted} - set(causes)),
        "woken twice": repeats(causes),
    }


def count_settled(items, firsts):
    """For one journal. `firsts` has, by call, the first result or decision, if that was accepted."""
    outcomes = [
        (item.call_id, item.approved if isinstance(item, ApprovalDecided) else text_of(item.content))
        for item in items
        if isinstance(item, ApprovalDecided | ResultDelivered)
    ]
    return {
        "settled twice": repeats(call_id for call_id, _ in outcomes),
        "first overruled": sum(firsts.get(call_id, outcome) != outcome for call_id, outcome in outcomes),
    }
