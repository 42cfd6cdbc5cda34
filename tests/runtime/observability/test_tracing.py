import asyncio
import json
import socket
import subprocess
import sys

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from natter import Deferred, tool
from natter.agent.errors import ConfigError
from natter.agent.text import timestamp
from natter.runtime.config import load_config
from natter.runtime.observability.tracing import load_tracing
from natter.testing import call, fail, say
from tests.cli.program import natter
from tests.rig import until
from tests.security.support import Cellar

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
W3C = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "shop=1"}
ON = {"enabled": True}


class Collector:
    """An OTLP/HTTP receiver."""

    def __init__(self):
        self.spans, self.resources, self.headers, self.received = [], [], [], b""

    async def receive(self, request):
        self.received += (body := await request.read())
        self.headers.append(request.headers)
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.resources.append(attributes(batch.resource))
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return web.Response(content_type="application/x-protobuf")

    def named(self, operation):
        return [span for span in self.spans if span.name.split()[0] == operation]

    async def run(self, message_id):
        runs = lambda: [span for span in self.named("invoke_agent") if message_id in str(span)]  # noqa: E731
        return (await until(runs))[0]


def attributes(span):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}


def failure(span):
    assert (span.status.code == Status.STATUS_CODE_ERROR) == ("error.type" in attributes(span))
    return attributes(span).get("error.type")


@pytest.fixture
async def collector(monkeypatch):
    collector, app = Collector(), web.Application()
    app.router.add_post("/v1/traces", collector.receive)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{runner.addresses[0][1]}")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    yield collector
    await runner.cleanup()


@pytest.fixture
async def cellar(collector, rig):
    """`requests` has what is sent to the tool server. The service stops before the collector does."""
    subject, requests = f"mcp.{rig.prefix}", []

    async def keep(message):
        requests.append(message)

    await rig.connection.subscribe(subject, keep)
    async with Cellar().serving(rig.connection, subject) as cellar:
        cellar.requests, cellar.mcp = requests, [{"name": "cellar", "subject": subject}]
        yield cellar


def send(rig, content, headers, message_id="m-1", subject="chat.ann", **fields):
    rig.publish(subject, {"id": message_id, "content": content, **fields}, headers)
    return message_id


async def test_a_run_its_model_calls_and_its_tool_call_join_the_senders_trace(collector, rig, cellar):
    await rig.start(tracing=ON, mcp=cellar.mcp)
    rig.model.script = [call("look", {"value": "private"}), say("private", input_tokens=7, output_tokens=3)]

    run = await collector.run(send(rig, "private", W3C))

    (first, second), (look,) = collector.named("chat"), collector.named("execute_tool")
    assert [span.name for span in (run, first, look)] == ["invoke_agent natter", "chat scripted", "execute_tool look"]
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    assert run.parent_span_id.hex() == PARENT
    assert {span.parent_span_id for span in (first, look, second)} == {run.span_id}
    assert not any(map(failure, collector.spans))
    usage = (await rig.reply("m-1"))["usage"]
    assert attributes(run).items() >= {"gen_ai.conversation.id": "ann", "natter.run.status": "ok"}.items()
    assert attributes(run)["gen_ai.usage.input_tokens"] == usage["input_tokens"]
    chat = {"gen_ai.provider.name": "openai", "server.address": "127.0.0.1", "gen_ai.usage.output_tokens": 3}
    assert second.kind == Span.SPAN_KIND_CLIENT and attributes(second).items() >= chat.items()
    assert attributes(look)["gen_ai.tool.call.id"] == (await rig.event("tool_execution_start"))["call_id"]
    assert b"private" not in collector.received

    assert [sent["traceparent"].split("-")[2] for sent in rig.model.headers] == [
        first.span_id.hex(),
        second.span_id.hex(),
    ]
    passed_on = {"traceparent": f"00-{TRACE}-{look.span_id.hex()}-01", "tracestate": "shop=1"}
    assert cellar.metas[0].items() >= passed_on.items()
    assert cellar.requests[-1].headers.items() >= passed_on.items()
    assert "Mcp-Notify-To" in cellar.requests[-1].headers


@pytest.mark.parametrize(
    ("subject", "headers", "passed_on"),
    [
        ("chat.ann", {"b3": f"{TRACE}-{PARENT}-1"}, "b3"),
        ("chat.ann", {"b3": f"{TRACE}-{PARENT}"}, "b3"),
        ("chat", {"X-B3-TraceId": TRACE, "X-B3-SpanId": PARENT}, "x-b3-traceid"),
        ("chat.ann", W3C | {"b3": f"{'1' * 32}-{PARENT}-1"}, "b3"),
        ("api.ask.ann", {"Traceparent": W3C["traceparent"], "tracestate": "caf\u00e9"}, "traceparent"),
    ],
)
async def test_each_format_is_read_on_each_way_in_and_passed_on(collector, rig, cellar, subject, headers, passed_on):
    await rig.start(tracing=ON, mcp=cellar.mcp)

    run = await collector.run(send(rig, "call look wine", headers, subject=subject, sender_id="ann"))

    assert (run.trace_id.hex(), run.parent_span_id.hex(), failure(run)) == (TRACE, PARENT, None)
    for sent in (rig.model.headers[0], cellar.requests[-1].headers):
        assert TRACE in sent[passed_on] and TRACE in sent["traceparent"]


async def test_unreadable_context_starts_a_new_trace_and_an_unsampled_one_is_only_passed_on(collector, rig):
    await rig.start(tracing=ON)
    await rig.reply(send(rig, "hello", {"traceparent": f"00-{TRACE}-{PARENT}-00"}))

    run = await collector.run(send(rig, "hello", {"traceparent": "00-x", "b3": "-", "x-b3-traceid": "z"}, "m-2"))

    assert (run.parent_span_id, failure(run)) == (b"", None)
    assert {span.trace_id for span in collector.spans} == {run.trace_id}
    assert rig.model.headers[0]["traceparent"].split("-")[1::2] == [TRACE, "00"]


async def test_failures_are_named_without_their_text(collector, rig, cellar):
    @tool
    def broken(value: str) -> str:
        """Fails."""
        raise KeyError(value)

    await rig.start([broken], tracing=ON, mcp=cellar.mcp, llm={"retry_wait_s": 0.01})
    rig.model.script = [call("look", {"value": ""}) + call("broken", {"value": "private"}), fail(500, "private")]

    run = await collector.run(send(rig, "hello", W3C))

    assert [failure(span) for span in collector.spans] == [None, "tool_error", "KeyError", *["llm_rejected"] * 2]
    assert attributes(run)["natter.run.status"] == "error"
    assert [event.name for event in collector.named("chat")[1].events] == ["natter.retry"]
    assert b"private" not in collector.received


async def test_an_abort_and_a_stop_are_told_apart(collector, rig, cellar):
    service = await rig.start(tracing=ON, mcp=cellar.mcp, agent={"drain_timeout_s": 0.05})
    send(rig, "call look forever", W3C)
    await until(lambda: cellar.metas)
    await rig.ask("ann", type="abort")
    assert failure(await collector.run("m-1")) == "aborted"
    assert failure(collector.named("execute_tool")[0]) == "cancelled"

    send(rig, "call look forever", W3C, "m-2")
    await until(lambda: len(cellar.metas) == 2)
    await rig.stop(service)
    stopped = collector.named("invoke_agent")[1]
    assert failure(stopped) == "interrupted"

    await rig.start(tracing=ON, mcp=cellar.mcp)
    resumed = attributes(await collector.run("m-2"))
    assert resumed["natter.run.resumed"] and resumed["natter.run.id"] == attributes(stopped)["natter.run.id"]


async def test_a_message_that_joins_a_run_is_linked_to_it(collector, rig):
    release = asyncio.Event()

    @tool
    async def wait() -> str:
        """Waits."""
        await release.wait()
        return "done"

    await rig.start([wait], tracing=ON)
    rig.model.script = [call("wait"), "both"]
    send(rig, "first", W3C)
    await rig.event("tool_execution_start")
    send(rig, "second", {"traceparent": f"00-{'2' * 32}-{PARENT}-01"}, "m-2")
    await rig.ask("ann", type="name", name="so the second has arrived")
    release.set()

    assert [link.trace_id.hex() for link in (await collector.run("m-2")).links] == ["2" * 32]


def serving(rig, **variables):
    settings = {"NATS__URL": rig.nats_url, "NATS__PREFIX": rig.prefix, "HTTP__LISTEN": "127.0.0.1:0"}
    settings |= {"LLM__BASE_URL": rig.model.url, "LLM__MODEL": "scripted", "TOOLS__PYTHON": "natter.tools.clock"}
    return natter("serve", **{f"NATTER_{key}": value for key, value in settings.items()}, **variables)


async def test_logs_carry_the_trace_id_and_sigterm_flushes_the_spans(collector, rig):
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "3600000", "OTEL_SERVICE_NAME": "shop", "NATTER_TRACING__ENABLED": "true"}
    rig.model.script = [call("getTime"), "noon"]
    async with serving(rig, OTEL_EXPORTER_OTLP_HEADERS="x-key=hunter2,Bearer hunter2", **variables) as program:
        await program.shows("serving")
        await rig.reply(send(rig, "hello", W3C))
        await rig.ask("ann", type="reset")
        assert not collector.spans

    assert program.process.returncode == 0
    assert len(collector.spans) == 4
    assert (collector.resources[0]["service.name"], collector.headers[0]["x-key"]) == ("shop", "hunter2")
    assert "OTEL_EXPORTER_OTLP_HEADERS" in program.output and "hunter2" not in program.output
    traced = {line["event_type"]: line.get("trace_id") for line in map(json.loads, program.output.splitlines())}
    assert (traced["answer"], traced["tool_execution_end"], traced["command"]) == (TRACE, TRACE, None)


async def test_a_collector_that_never_answers_holds_up_neither_replies_nor_the_exit(rig):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        variables |= {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "NATTER_TRACING__ENABLED": "true"}
        async with serving(rig, **variables) as program:
            await program.shows("serving")
            assert await rig.answer("ann", "hello") == "heard hello"

    assert program.process.returncode == 0
    assert "spans_not_flushed" in program.output


async def test_when_off_nothing_is_wrapped_or_passed_on(rig, cellar):
    service = await rig.start(mcp=cellar.mcp)

    await rig.reply(send(rig, "call look wine", W3C))

    assert service.setup.agent.toolbox is service.catalogue and service.setup.watch_run is None
    assert TRACE not in str([rig.model.headers, cellar.metas, cellar.requests[-1].headers])


WITHOUT_THE_EXTRA = """
import sys
from natter.cli.main import main
from natter.runtime.config import load_config
from natter.runtime.service import Service

Service(load_config(None, {"NATTER_LLM__MODEL": "scripted"}))
assert not [name for name in sys.modules if "opentelemetry" in name or "otel" in name]
sys.modules["opentelemetry"], sys.argv[1:] = None, ["serve"]
main()
"""


def test_opentelemetry_is_imported_only_when_on_and_its_absence_is_explained(monkeypatch):
    monkeypatch.setenv("NATTER_TRACING__ENABLED", "true")
    ended = subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTRA], capture_output=True, text=True, timeout=60)
    assert ended.returncode == 2
    assert "tracing.enabled: OpenTelemetry is missing" in ended.stderr and "extra `otel`" in ended.stderr


@pytest.mark.parametrize(
    ("variable", "value"),
    [("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"), ("OTEL_TRACES_EXPORTER", "zipkin"), ("OTEL_BSP_MAX_QUEUE_SIZE", "-1")],
)
def test_a_variable_that_cannot_be_obeyed_stops_the_start(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=r"tracing\.enabled: .*OTEL_"):
        load_tracing(load_config(None, {"NATTER_TRACING__ENABLED": "true"}).tracing)


async def test_delete_still_erases_the_workspace(collector, rig, tmp_path):
    await rig.start(tracing=ON, workspace={"root": str(tmp_path)})
    rig.model.script = [call("write", {"path": "notes.txt", "content": "mine"}), "done"]
    await rig.answer("ann", "write it down")
    assert list(tmp_path.iterdir())

    assert (await rig.ask("ann", type="delete"))["status"] == "ok"

    assert list(tmp_path.iterdir()) == []


async def test_no_span_stays_open_through_a_wait_and_a_run_says_what_started_it(collector, rig):
    async def ticket(value: str):
        return Deferred("It is open.")

    await rig.start([tool(ticket)], tracing=ON)
    sent = rig.send("ann", "call ticket x", thread_id="trip")
    call_id = (await rig.event("tool_call_waiting"))["call_id"]
    [parked] = map(attributes, await until(lambda: collector.named("invoke_agent")))
    await rig.ask("ann", channel="control", type="resolve", call_id=call_id, content="done", thread_id="trip")
    woken = attributes(await collector.run(sent))
    await rig.ask("ann", channel="control", type="schedule", content="ring", at=timestamp())
    scheduled = attributes((await until(lambda: collector.named("invoke_agent")[2:]))[0])

    assert (parked["natter.run.status"], parked["natter.thread.id"]) == ("waiting", "trip")
    assert (woken["natter.run.status"], woken["natter.run.id"]) == ("ok", parked["natter.run.id"])
    assert attributes(collector.named("execute_tool")[0])["natter.tool.waits_for"] == "result"
    assert (scheduled["natter.run.cause"], scheduled["natter.run.resumed"]) == ("schedule", False)
