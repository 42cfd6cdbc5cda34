import asyncio
import csv
import io
import json

import pytest

from natter import Text, ToolResult, Usage, tool
from natter.agent.errors import ConfigError
from natter.cli import usage as command
from natter.reports.usage import Batch, DailySums, UsageRow
from natter.runtime.store import JetStreamStore
from natter.testing import call, fail, say
from tests.agents import look
from tests.cli.program import natter
from tests.conversation.test_agents import HELPED
from tests.reports.support import PRICED, reports_of, usage_of

TOKENS = {"input_tokens": 1000, "output_tokens": 100}


def counts(rows, *names):
    return [tuple(getattr(row, name) for name in names) for row in rows]


async def test_replicas_sum_by_model_and_agent_and_the_journals_by_sender(rig):
    settings = HELPED | PRICED | {"models": {"big": rig.sections()["llm"] | {"model": "larger"}}}
    services = [await rig.start([look], **settings) for _ in range(2)]
    rig.model.script = [
        *[call("ask_research", {"task": "Dig."}, **TOKENS), say("Found.", **TOKENS), say("Done.", **TOKENS)],
        *[say("Hello.", **TOKENS), fail(400)],
    ]
    await rig.answer("ann", "one", thread_id="t")
    await rig.ask("=1+1", type="configure", model="big")
    await rig.answer("=1+1", "two")
    await rig.ask("=1+1", "three")
    await rig.ask("ann", type="nonsense")
    await JetStreamStore(rig.js, rig.names).fork("=1+1", "copy")
    await asyncio.gather(*map(rig.stop, services))

    assert counts(
        await usage_of(rig, "model", "agent"), "model", "agent", "turns", "errors", "input_tokens", "cost"
    ) == [
        ("larger", "default", 1, 1, 1000, 0),
        ("scripted", "default", 2, 0, 2000, 0.006),
        ("scripted", "research", 1, 0, 1000, 0.003),
    ]
    async with natter("usage", "--by", "Sender", "--json", "--nats", rig.nats_url, "--prefix", rig.prefix) as program:
        assert await program.finish() == 0, program.output
    rows = [json.loads(line) for line in program.output.splitlines()]
    assert [(row["sender"], row["turns"], row["errors"], row["cost"]) for row in rows] == [
        ("=1+1", 1, 1, 0),
        ("ann", 3, 0, 0.009),
    ]


async def test_a_reindex_adds_what_a_crash_lost_and_keeps_what_erased_senders_spent(rig):
    rig.model.script = lambda _: say("Hello.", **TOKENS)
    service, store = await rig.start(**PRICED), JetStreamStore(rig.js, rig.names)
    await rig.answer("ann", "one")
    await rig.answer("bob", "two")
    await rig.crash(service, forget=True)

    await store.reindex()
    assert counts(await usage_of(rig), "turns", "input_tokens") == [(2, 2000)]

    await store.delete("bob")
    await store.reindex()
    assert counts(await usage_of(rig), "turns", "input_tokens") == [(2, 2000)]


async def test_a_compaction_counts_as_a_turn_of_its_model(rig):
    rig.model.script = [say(text, **TOKENS) for text in ("Words. " * 300, "Words. " * 300, "A summary.")]
    service = await rig.start(compaction={"keep_tokens": 100}, **PRICED)
    for text in ("one", "two"):
        await rig.answer("ann", text)
    assert (await rig.ask("ann", type="compact"))["result"]["compacted"]
    await rig.stop(service)

    assert counts(await usage_of(rig, "model"), "model", "turns", "cost") == [("scripted", 3, 0.009)]


async def test_what_a_tool_reports_is_counted_and_shown_on_its_step(rig):
    @tool
    async def paint(value: str) -> ToolResult:
        """Costs money."""
        return ToolResult([Text("Painted.")], usage=Usage(cost=0.04))

    service = await rig.start([paint])
    await rig.answer("ann", "call paint x")
    await rig.stop(service)

    assert counts(await usage_of(rig, "model", "agent"), "model", "agent", "turns", "cost")[0] == (
        "(tools)",
        "default",
        0,
        0.04,
    )
    assert [step.usage.cost for step in (await reports_of(rig).timeline("ann")).steps if step.kind == "tool"] == [0.04]


async def test_batches_count_once_whoever_writes_at_the_same_time_and_rows_are_bounded(rig):
    sums, day = DailySums((await rig.start()).index), "2026-01-01"
    row = UsageRow(day, "m", "default", turns=1)

    await asyncio.gather(*(sums.add(day, [row], Batch(f"replica-{number % 4}", 1)) for number in range(8)))
    assert counts(await sums.read(day), "turns") == [(4,)]

    await sums.add(day, [UsageRow(day, f"m{number}", "default", turns=1) for number in range(300)], Batch("other", 1))
    rows = await sums.read(day)
    assert (len(rows), rows[-1].model, sum(row.turns for row in rows)) == (257, "(other)", 304)


def test_no_sender_can_put_a_formula_into_the_csv():
    senders = ["=1+1", " @SUM(A1)", "a;-2", 'a;"=3', "a\n=4", "a\t=5", "Zoë, Ltd"]
    text = command.to_csv([UsageRow(sender=one, turns=2, cost=1e-6) for one in senders], ["sender"]).decode("utf-8-sig")

    for separator in ",;\t":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.strip().startswith(tuple("=+-@"))]
    assert list(csv.reader(io.StringIO(text)))[-1] == ["Zoë, Ltd", "2", "0", "0", "0", "0", "0", "0.000001"]


def test_the_table_has_a_total_and_aligned_figures():
    rows = [UsageRow(model="a", turns=1200, cost=1.5), UsageRow(model="", errors=1)]

    assert command.to_table(rows, ["model"]).splitlines() == [
        "MODEL      TURNS  ERRORS  INPUT  OUTPUT  CACHE READ  CACHE WRITE    COST",
        "a          1,200       0      0       0           0            0  1.5000",
        "(unknown)      0       1      0       0           0            0  0.0000",
        "total      1,200       1      0       0           0            0  1.5000",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"by": "week"}, "--by: 'week' is not a list of day"),
        ({"since": "01/02/2026"}, "YYYY-MM-DD"),
        ({"as_json": True, "as_csv": True}, "either"),
    ],
)
def test_an_unusable_option_is_named(options, cause):
    with pytest.raises(ConfigError, match=cause):
        command.usage(**options)
