import math
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from natter.bus.settings import NatsSettings
from natter.bus.streams import ensure_streams
from natter.cluster.ownership import create_consumer
from natter.gateways.http.metrics import GatewayMetrics
from natter.runtime.observability import gauges
from natter.runtime.observability.metrics import Metrics
from natter.testing import NatsServer, call, fail, say
from tests.agents import Gate, look
from tests.rig import Rig, until

ROOT = Path(__file__).parents[3]
NAME = re.compile(r"\b(?:natter|agent_sessions|message_processing|tool_execution_errors|session_recovery)_\w+")
MODEL = {"model": "scripted"}


@pytest.fixture(autouse=True)
def sample_often(monkeypatch):
    monkeypatch.setattr(gauges, "_BACKLOG_EVERY_S", 0.05)


def value(service, name, **labels):
    return service.metrics.registry.get_sample_value(name, labels)


async def series(rig, service):
    _, page = await rig.get(service, "/metrics")
    families = text_string_to_metric_families(page)
    return {(sample.name, *sample.labels.items()) for family in families for sample in family.samples}


def exported():
    """The name of each metric, and of a histogram's parts."""
    suffixes = {"counter": ["_total"], "gauge": [""], "histogram": ["", "_bucket", "_count", "_sum"]}
    families = [*Metrics().registry.collect(), *GatewayMetrics(int, bool).registry.collect()]
    return [[family.name + suffix for suffix in suffixes[family.type]] for family in families]


async def test_a_run_is_timed_and_its_tokens_cost_and_retries_are_counted(rig):
    service = await rig.start([look], llm={"prices": {"input": 2, "output": 10}, "retry_wait_s": 0.01})
    usage = {"input_tokens": 1000, "output_tokens": 100}
    rig.model.script = [fail(503), call("look", {"value": "x"}, **usage), say("a b c d", pace_s=0.02, **usage)]

    await rig.answer("ann", "hi")

    await until(lambda: value(service, "natter_inputs_total", outcome="ok") == 1)
    for name in ("message_processing_latency", "natter_queue_wait"):
        assert value(service, f"{name}_seconds_count") == 1
        assert value(service, f"{name}_seconds_sum") > 0
    assert value(service, "natter_tool_latency_seconds_count", tool="look") == 1
    assert value(service, "tool_execution_errors_total", tool="look") == 0
    assert value(service, "natter_model_calls_total", outcome="ok", **MODEL) == 2
    assert value(service, "natter_model_retries_total", **MODEL) == 1
    first_token = value(service, "natter_model_first_token_seconds_sum", **MODEL)
    assert 0 < first_token < value(service, "natter_model_latency_seconds_sum", **MODEL)
    assert value(service, "natter_model_tokens_total", kind="input", **MODEL) == 2000
    assert value(service, "natter_model_tokens_total", kind="output", **MODEL) == 200
    assert value(service, "natter_model_cost_total", **MODEL) == pytest.approx(0.006)
    assert value(service, "agent_sessions_active") == 1
    await until(lambda: value(service, "natter_session_cache_bytes"))
    await until(lambda: value(service, "natter_event_loop_lag_seconds_count"))


async def test_failures_are_counted_from_a_zero_that_was_there_before(rig):
    service = await rig.start([look], llm={"attempts": 1})
    rig.model.script = [call("look", {"wrong": 1}), fail(503)]

    def counts():
        outcomes = ("llm_unavailable", "invalid_message", "dead")
        return [
            *(value(service, "natter_inputs_total", outcome=outcome) for outcome in outcomes),
            value(service, "natter_model_calls_total", outcome="llm_unavailable", **MODEL),
            value(service, "natter_dead_letters_total"),
        ]

    assert set(counts()) == {0}
    await rig.ask("ann", "hi")
    await rig.ask("ann", "")
    rig.publish("chat", {"content": "from nobody"})

    await until(lambda: set(counts()) == {1})
    assert value(service, "tool_execution_errors_total", tool="look") == 1


async def test_a_compaction_is_counted(rig):
    service = await rig.start()
    rig.model.script = lambda request: "short"
    await rig.answer("ann", "long " * 2000)

    await rig.ask("ann", type="compact")

    assert value(service, "natter_compactions_total") == 1


async def test_nothing_that_senders_or_the_model_make_up_adds_a_series(rig):
    service = await rig.start([look])
    await rig.answer("first", "call invented x")
    before = await series(rig, service)

    for n in range(5):
        await rig.answer(f"sender{n}", f"call invented{n} x")
        await rig.ask(f"sender{n}", type="configure", model=f"model{n}")
        await rig.ask(f"sender{n}", type=f"command{n}")

    assert await series(rig, service) == before


async def test_input_that_does_not_fit_in_memory_is_the_backlog(rig):
    gate = Gate()
    service = await rig.start([gate.tool], nats={"partitions": 1}, limits={"input_bytes": 1000})
    rig.send("ann", "call write x")
    await until(lambda: gate.started)
    for sender in ("bob", "cat", "dan"):
        rig.send(sender, "hi")

    await until(lambda: (value(service, "natter_inbox_messages"), value(service, "natter_backlog")) == (4, 3))
    age = value(service, "natter_backlog_age_seconds")
    await until(lambda: value(service, "natter_backlog_age_seconds") > age > 0)
    assert value(service, "natter_sessions_busy") == 1
    assert value(service, "natter_input_bytes") > 1000

    gate.open.set()
    emptied = ("inbox_messages", "backlog", "backlog_age_seconds", "sessions_busy", "input_bytes")
    await until(lambda: {value(service, f"natter_{name}") for name in emptied} == {0})


async def test_a_wait_for_approval_is_counted_but_is_neither_input_nor_work(rig):
    service = await rig.start([look], tools={"approval": ["look"]})

    rig.send("ann", "call look x")
    await rig.event("tool_approval_requested")

    await until(rig.inbox_is_empty)
    await until(lambda: (value(service, "natter_inbox_messages"), value(service, "natter_backlog")) == (0, 0))
    assert (value(service, "natter_sessions_busy"), value(service, "natter_waits_total", kind="approval")) == (0, 1)


async def test_a_dead_replicas_partitions_count_as_takeovers_and_its_sessions_as_recoveries(rig):
    first = await rig.start(nats={"partitions": 2})
    await until(lambda: value(first, "natter_partitions_owned") == value(first, "natter_partitions") == 5)
    await rig.answer("ann", "hi")
    assert value(first, "session_recovery_time_seconds_count") == 0
    await rig.crash(first)

    second = await rig.start(nats={"partitions": 2})

    await until(lambda: value(second, "natter_takeovers_total") == 5)
    await until(lambda: value(second, "natter_partitions_unserved") == 0)
    assert value(second, "natter_partitions_owned") == 5
    await rig.answer("ann", "again")
    assert value(second, "session_recovery_time_seconds_count") == 1


async def test_a_partition_whose_consumer_cannot_be_made_is_unserved_and_its_input_ages(rig):
    inbox = await ensure_streams(rig.js, NatsSettings(prefix=rig.prefix, partitions=1, inbox_max_bytes=1 << 20))
    await create_consumer(rig.js, rig.names, "stranger", inbox.subject_of(0, rig.names))
    service = await rig.start(nats={"partitions": 1})

    rig.send("ann", "hi")

    await until(lambda: (value(service, "natter_partitions_unserved"), value(service, "natter_backlog")) == (1, 1))
    assert value(service, "natter_backlog_age_seconds") > 0


async def test_without_nats_a_replica_is_not_ready_and_does_not_know_the_backlog(prefix):
    with NatsServer() as server:
        async with Rig(server.url, prefix) as rig:
            service = await rig.start()
            await until(lambda: value(service, "natter_backlog") == 0)
            assert value(service, "natter_ready") == 1

            server.kill()

            await until(lambda: value(service, "natter_ready") == 0)
            await until(lambda: math.isnan(value(service, "natter_backlog")))


@pytest.mark.parametrize(
    "file",
    [
        "deploy/prometheus/alerts.yml",
        "deploy/prometheus/alerts.test.yml",
        "deploy/grafana/natter.json",
        "deploy/helm/natter/templates/autoscaling.yaml",
        "docs/monitoring.md",
        "docs/deployment.md",
    ],
)
def test_every_metric_that_a_file_names_exists(file):
    named = set(NAME.findall((ROOT / file).read_text()))

    assert named and named <= {name for names in exported() for name in names}


def test_the_manual_has_every_metric_and_a_runbook_for_every_alert():
    manual, rules = (ROOT / "docs/monitoring.md").read_text(), (ROOT / "deploy/prometheus/alerts.yml").read_text()
    alerts = re.findall(r"alert: (\w+)", rules)

    assert [name for name, *_ in exported() if f"`{name}`" not in manual and not name.startswith("process_")] == []
    assert re.findall(r"^### (Natter\w+)", manual, re.M) == alerts
    assert re.findall(r"monitoring.md#(\w+)", rules) == [alert.lower() for alert in alerts]
