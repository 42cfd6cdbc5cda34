"""Three replicas under steady traffic and a seeded series of faults. `python -m tests.faults.chaos --help`."""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from natter.agent.errors import BusError
from natter.bus.jetstream import with_retries
from natter.cli.common import run_until_signalled
from natter.protocol.subjects import to_token
from natter.runtime.config import LogSettings
from natter.runtime.observability.logs import configure_logging
from natter.testing import call, say
from natter.testing.nats_binary import debian_nats_server
from natter.tools.python import tool
from tests.faults.audit import audit, is_turned_away
from tests.faults.fleet import PATIENCE_S, Fleet, Link, account_with, nats_servers, sender_in, set_quota
from tests.faults.visitors import Visitors
from tests.faults.waiters import Waiters
from tests.rig import Rig, text_of

_OLDER_FAULTS = ("kill", "freeze", "drain", "server_restart", "stall", "stutter", "kill_in_outage", "drop")
FAULTS = (*_OLDER_FAULTS, "overload", "full_store", "gateway_kill")
_TOOLS = ("buy", "look", "ticket", "refund")
_SECONDS_A_FAULT = 5
_UNANSWERED_A_SENDER = 3
_LOOK_IN_OUTBOX_S = 3
_MESSAGES_A_SECOND = 80  # at most, so that a small machine has CPU left to recover with
_QUOTA = 20 << 30
_BARE_PARTITION = 16  # the senders' come before it


class Traffic:
    """Senders that steer or follow up, on their own subject or the bare one, and the model and tools they reach."""

    def __init__(self, rig, seed, senders):
        self.sent, self.effects, self.unknown = collections.defaultdict(list), [], set()
        self.turned_away, self.forbidden, self._senders = collections.defaultdict(set), set(), senders
        self.copies = collections.Counter()
        self._rig, self._seed, self._delays = rig, seed, random.Random(seed)
        self._accepted, self.answered, self._numbers = {}, {}, itertools.count()

    async def start(self, more_tools):
        async def buy(value: str):
            self.effects.append(value)
            return await look(value)

        async def look(value: str):
            await asyncio.sleep(self._delays.uniform(0, 0.4))
            return value

        async def note(message):
            self.note(json.loads(message.data))

        self._rig.model.script = self._answer
        await self._rig.serve_tools(buy, tool(look, read_only=True), *more_tools, timeout_s=5)
        await self._rig.connection.subscribe(self._rig.names.reply("*"), note)

    async def flow(self, messages, seconds, faults):
        """So many messages over `seconds`, and more at that pace if the faults outlast them."""
        pause_s, counted = seconds * self._senders / messages, itertools.count()

        async def talk(number):
            sender, rng = f"user{number}@example.com", random.Random(f"{self._seed} {number}")
            await asyncio.sleep(rng.uniform(0, pause_s))
            while next(counted) < messages or not faults.done():
                await self._hold_back(sender)
                verb, mode = rng.choice(["buy", "look", "chat"]), "steer" if number % 2 else "follow_up"
                await self._send(sender, verb, mode, bare=number % 5 == 0)
                await asyncio.sleep(rng.uniform(0, 2 * pause_s))

        await asyncio.gather(*map(talk, range(self._senders)))

    async def probe(self, partition, times=1):
        """Returns when that partition's own probing sender has had so many answers."""
        bare = partition == _BARE_PARTITION
        sender = "probe" if bare else sender_in(partition, "probe")
        for _ in range(times):
            await self.answer_to(await self._send(sender, "chat", "steer", bare), 0.02)

    async def surge(self, size):
        """So many new senders write at once, and another sends as many messages. Returns when all are accepted."""
        stem = f"surge{next(self._numbers)}"

        async def one_after_another(senders, mode):
            for sender in senders:
                await self._send(sender, "buy" if mode == "steer" else "chat", mode, bare=False)

        crowds = [[f"{stem}-{lane}-{number}" for number in range(size // 10)] for lane in range(10)]
        await asyncio.gather(
            one_after_another([stem] * size, "reject"), *(one_after_another(crowd, "steer") for crowd in crowds)
        )

    async def settle(self):
        """Waits for as long as replies keep coming."""
        known = None
        while known != (known := len(self.answered)):
            await asyncio.gather(*(self.answer_to(ids[-1], 0.2) for ids in self.sent.values()))

    async def _hold_back(self, sender):
        """Keeps a machine that is too slow for the pace from drowning."""
        for input_id in self.sent[sender][-_UNANSWERED_A_SENDER - 1 : -_UNANSWERED_A_SENDER]:
            await self.answer_to(input_id, 0.5)

    async def answer_to(self, input_id, pause_s):
        """The audit counts a reply that never comes."""
        started = time.monotonic()
        while input_id not in self.answered and time.monotonic() - started < PATIENCE_S:
            await asyncio.sleep(pause_s)

    async def follow_outbox(self):
        """A reply sent while this connection was down is only there. One reader serves all, so as to spare NATS."""
        names, since = self._rig.names, time.time()
        while True:
            await asyncio.sleep(_LOOK_IN_OUTBOX_S)
            with contextlib.suppress(BusError):
                began = time.time()
                for message in await self._rig.js.replay(names.outbox_stream, names.reply("*"), since, 100_000):
                    self.note(json.loads(message.data))
                since = began

    def note(self, reply):
        if is_turned_away(reply):
            self.turned_away[reply["error"]["message"].partition(";")[0]].update(reply["in_reply_to"])
        self.answered |= dict.fromkeys(reply["in_reply_to"], datetime.fromisoformat(reply["timestamp"]).timestamp())

    @property
    def slowest_s(self):
        return max(self.answered.get(input_id, 0) - at for input_id, at in self._accepted.items())

    async def publish(self, sender, fields, bare=False):
        """An input is accepted once it has JetStream's receipt. Until then it is sent again, under the same ID."""
        names, input_id = self._rig.names, f"m{next(self._numbers)}"
        own = names.control if "type" in fields else names.chat
        body = json.dumps({"id": input_id, "sender_id": sender} | fields).encode()

        async def attempt():
            self.copies[input_id] += 1
            await self._rig.js.publish(f"{names.prefix}.chat" if bare else own(to_token(sender)), body)

        await with_retries(attempt)
        return input_id

    async def _send(self, sender, verb, mode, bare):
        input_id = await self.publish(sender, {"content": f"{verb} v{next(self._numbers)}", "mode": mode}, bare)
        self.sent[sender].append(input_id)
        self._accepted[input_id] = time.time()
        return input_id

    async def _answer(self, request):
        await asyncio.sleep(self._delays.uniform(0, 0.2))
        fresh = list(itertools.takewhile(lambda one: one["role"] != "assistant", reversed(request["messages"])))
        results = [one for one in fresh if one["role"] == "tool" and "came in time" not in text_of(one)]
        self.unknown |= {one["tool_call_id"] for one in results if "outcome unknown" in text_of(one)}
        orders = [text_of(one).partition(" ") for one in fresh if one["role"] == "user"]
        calls = [call(verb, {"value": value}) for verb, _, value in orders if verb in _TOOLS]
        calls += [call("ask_errands", {"task": task}) for verb, _, task in orders if verb == "delegate"]
        return sum(calls, say("")) if calls else "done"


class Faults:
    """Each public method is one fault. The next begins when the partitions are spread evenly again."""

    def __init__(self, rig, fleet, servers, links, traffic, visitors, seed, surge):
        self.seconds, self._visitors, self._older = collections.defaultdict(list), visitors, {}
        self._fleet, self._servers, self._links, self._traffic = fleet, servers, links, traffic
        self._rig, self._rng, self._replicas, self._surge = rig, random.Random(seed), {}, surge

    async def start(self, past, older):
        """`older` is the command of an older version, which is one of the replicas until `upgrade`."""
        self._older = {self._links[0]: older} if older else {}
        for link in self._links:
            self._replace(link)
        await self._recover()
        # A takeover includes loading the session, so the probes get a past.
        await asyncio.gather(*(self._traffic.probe(one, times=past) for one in range(_BARE_PARTITION + 1)))

    async def inflict(self, count, kinds):
        rounds = (self._rng.sample(kinds, len(kinds)) for _ in itertools.count())
        for fault in itertools.islice(itertools.chain.from_iterable(rounds), count):
            await asyncio.sleep(self._rng.uniform(0.2, 1))
            print(time.strftime("%X"), fault, file=sys.stderr, flush=True)
            await getattr(self, fault)(self._rng.choice(self._links))
            await self._recover()

    async def upgrade(self):
        self._older = {}
        await self.drain(self._links[0])
        await self._recover()

    async def kill(self, link):
        await self._time_takeover("kill", link, self._replicas[link].kill)
        self._replace(link)

    async def freeze(self, link):
        await self._time_takeover("freeze", link, self._replicas[link].freeze)
        self._replicas[link].thaw()

    async def stall(self, link):
        """The replica runs on, and its writes arrive after its successor's."""
        await self._time_takeover("stall", link, link.stall)
        await asyncio.sleep(0.5)
        link.resume()

    async def drop(self, link):
        """The replica runs on while its connection is closed, until about when the others take over, or just after."""
        await link.drop(self._rng.uniform(0.05, 1.2))

    async def gateway_kill(self, _):
        await self._visitors.kill_gateway()

    async def stutter(self, link):
        """A freeze that ends just as the others are taking over."""
        self._replicas[link].freeze()
        await asyncio.sleep(self._rng.uniform(2.4, 3.6))
        self._replicas[link].thaw()

    async def drain(self, link):
        await self._time_takeover("drain", link, self._replicas[link].terminate)
        assert await self._replicas[link].exit_status() == 0
        self._replace(link)

    async def server_restart(self, _):
        server = self._rng.choice(self._servers)
        server.kill()
        await asyncio.sleep(self._rng.uniform(0.2, 4))
        await asyncio.to_thread(server.start)

    async def kill_in_outage(self, link):
        outage = asyncio.create_task(self.server_restart(link))
        await asyncio.sleep(0.1)
        self._replicas[link].kill()
        self._replace(link)
        await outage

    async def overload(self, link):
        """A surge of senders and a flood from one, and a replica is killed while it works them off."""
        await self._traffic.surge(self._surge)
        self._replicas[link].kill()
        self._replace(link)
        await asyncio.gather(*map(self._traffic.probe, range(_BARE_PARTITION)))

    async def full_store(self, _):
        """The account's quota shrinks to about what is stored, and is raised again some seconds later."""
        account = await with_retries(self._rig.connection.client.jetstream().account_info)
        set_quota(self._servers, account.storage + self._rng.randrange(-300_000, 100_000))
        await asyncio.sleep(self._rng.uniform(3, 8))
        set_quota(self._servers, _QUOTA)

    async def _time_takeover(self, fault, link, strike):
        partitions = await with_retries(self._fleet.partitions_of, self._replicas[link])
        strike()
        started = time.monotonic()
        await asyncio.gather(*(self._traffic.probe(one) for one in partitions if one <= _BARE_PARTITION))
        fault += " beside the older version" if self._older else ""
        self.seconds[fault].append(time.monotonic() - started)
        print(f"  served again after {self.seconds[fault][-1]:.1f} s", file=sys.stderr, flush=True)

    def _replace(self, link):
        sections = {
            "nats": {"url": link.urls, "stream_replicas": len(self._servers)},
            "agent": {"max_steering": 1000, "max_follow_ups": 1000, "max_turns": 1000},
            "limits": {"messages_per_minute": 1000},
        }
        if link not in self._older:
            sections["agent"]["helpers"] = ["errands"]
            sections |= {"tools": {"operator_approval": ["refund"]}, "agents": {"errands": {"tools": ["buy"]}}}
        self._replicas[link] = self._fleet.spawn(self._older.get(link), **sections)

    async def _recover(self):
        for replica in self._replicas.values():
            await replica.ready()
        await self._fleet.spread_over(self._replicas.values())


async def run_chaos(folder, *, servers, messages, faults, seed, kinds=FAULTS, senders=120, binary=None, older=None):
    """Returns the figures of the run, and the count of each kind of broken promise.

    With `older`, one replica is of that version for the first quarter of the faults. Threads and waits begin after it.
    """
    async with contextlib.AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(nats_servers(servers, binary, account_with(_QUOTA)))
        rig = await stack.enter_async_context(Rig([server.url for server in cluster], "natter", watch=False))
        links = [await stack.enter_async_context(Link(cluster)) for _ in range(3)]
        traffic = Traffic(rig, seed, senders)
        waiters = Waiters(rig, traffic, seed, min(senders // 12, 10))
        await traffic.start(waiters.tools)
        stack.callback(asyncio.create_task(traffic.follow_outbox()).cancel)
        fleet = stack.enter_context(Fleet(rig, folder))
        visitors = await stack.enter_async_context(Visitors(rig, traffic, seed, min(senders // 24, 5)))
        trouble = Faults(rig, fleet, cluster, links, traffic, visitors, seed, surge=min(messages // 10, 1000))
        await trouble.start(min(senders // 12, 10), older)
        await visitors.start()
        upgraded = asyncio.Event()

        async def inflict():
            if older:
                await trouble.inflict(faults // 4, _OLDER_FAULTS)
                await trouble.upgrade()
            upgraded.set()
            await trouble.inflict(faults - faults // 4 if older else faults, kinds)

        async with asyncio.TaskGroup() as tasks:
            inflicting = tasks.create_task(inflict())
            tasks.create_task(visitors.flow(inflicting))
            seconds = max(faults * _SECONDS_A_FAULT, messages / _MESSAGES_A_SECOND)
            tasks.create_task(traffic.flow(messages, seconds, inflicting))
            await upgraded.wait()
            tasks.create_task(waiters.flow(inflicting))
        await traffic.settle()
        of_waiters = await waiters.audit()
        broken = await audit(rig.js, rig.names, traffic.sent, traffic.effects, traffic.copies)
        broken.update(of_waiters)
        broken.update(await visitors.audit())
        broken["ran though denied"] = len(traffic.forbidden.intersection(traffic.effects))
        version = rig.connection.client.connected_server_version
        figures = {
            "nats": f"{version.major}.{version.minor}.{version.patch}",
            "servers": servers,
            "messages": sum(map(len, traffic.sent.values())),
            "through the gateways": visitors.posted,
            "episodes in threads": dict(waiters.episodes),
            "faults": faults,
            "load average": round(os.getloadavg()[1], 1),
            "side effects": len(traffic.effects),
            "outcome unknown": len(traffic.unknown),
            "turned away": {cause: len(ids) for cause, ids in traffic.turned_away.items()},
            "quarantined": sum(len(process.logged("run_quarantined")) for process in fleet.processes),
            "slowest reply": round(traffic.slowest_s, 1),
            "seconds until served, median and worst": {
                fault: [round(statistics.median(times), 1), round(max(times), 1)]
                for fault, times in sorted(trouble.seconds.items())
            },
        }
        errors = [line for process in fleet.processes for line in process.logged("error", "level")]
        errors = [line for line in errors if not line["event_type"].startswith("storage_")]
        return figures, dict(broken) | {"histories refused": len(rig.model.refusals), "errors logged": len(errors)}


def main():
    parser = argparse.ArgumentParser(description="Exits with 1 if a promise was broken.")
    parser.add_argument("--suite", nargs="+", default=["trixie", "forky"], help="Debian suites to take NATS from")
    parser.add_argument("--servers", nargs="+", type=int, default=[1, 3])
    parser.add_argument("--messages", type=int, default=10_000)
    parser.add_argument("--senders", type=int, default=120)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--older", help="the `natter` command of an older version, to run among the replicas at first")
    options = parser.parse_args()
    configure_logging(LogSettings(level="error"))
    failed = False
    for suite, servers in itertools.product(options.suite, options.servers):
        folder = Path(tempfile.mkdtemp(prefix="natter-chaos-"))
        print(f"{suite}, {servers} server(s); the replicas' logs are in {folder}", file=sys.stderr)
        sizes = {name: getattr(options, name) for name in ("messages", "senders", "faults")} | {"servers": servers}
        programs = {"binary": debian_nats_server(suite), "older": options.older}
        outcome = run_until_signalled(run_chaos(folder, **sizes, **programs, seed=options.seed))
        if isinstance(outcome, signal.Signals):
            sys.exit(f"stopped by {outcome.name}")
        figures, broken = outcome
        print(json.dumps(figures | broken), flush=True)
        failed |= any(broken.values())
    sys.exit(failed)


if __name__ == "__main__":
    main()
