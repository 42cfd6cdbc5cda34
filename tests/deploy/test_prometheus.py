"""The alerts, the dashboard and KEDA's query, on a real Prometheus."""

import asyncio
import json
import math
import re

import httpx
import pytest
import yaml

from natter.testing import fail
from natter.testing.nats_server import free_port
from tests.agents import Gate, look
from tests.deploy.programs import ROOT, answers, render, run
from tests.rig import echo, text_of, until

ALERTS = ROOT / "deploy/prometheus/alerts.yml"
DASHBOARD = json.loads((ROOT / "deploy/grafana/natter.json").read_text())
VARIABLES = {"$job": "natter", "$namespace": ".*", "$__rate_interval": "5m", "$__range": "1h"}


class Prometheus:
    def __init__(self, address):
        self._url = f"http://{address}/api/v1"

    async def _get(self, path, **parameters):
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:
            return (await http.get(f"{self._url}/{path}", params=parameters)).raise_for_status().json()["data"]

    async def numbers(self, query):
        query = re.sub(r"\$\w+", lambda found: VARIABLES[found[0]], query)
        values = [float(one["value"][1]) for one in (await self._get("query", query=query))["result"]]
        return [value for value in values if math.isfinite(value)]

    async def until(self, query, *wanted):
        async def has_them():
            return await self.numbers(query) == list(wanted)

        await until(has_them, 60)

    async def until_alerts(self, *wanted):
        """Pending or firing: promtool's tests cover how long that takes."""

        async def has_them():
            return set(wanted) <= {alert["labels"]["alertname"] for alert in (await self._get("alerts"))["alerts"]}

        await until(has_them, 60)


@pytest.fixture
def scrape(start, tmp_path):
    async def scrape(services, **labels):
        """With Compose's configuration, but sooner and with fixed targets."""
        config = yaml.safe_load((ROOT / "deploy/compose/prometheus.yml").read_text())
        config |= {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "rule_files": [str(ALERTS)]}
        [job] = config["scrape_configs"] = [one for one in config["scrape_configs"] if one["job_name"] == "natter"]
        address = f"127.0.0.1:{free_port()}"
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [f"127.0.0.1:{one.http_port}" for one in services], "labels": labels}]
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        places = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
        start("prometheus", *places, f"--web.listen-address={address}")
        await until(lambda: answers(f"http://{address}/-/ready"), 60)
        await Prometheus(address).until("sum(natter_ready)", len(services))
        return Prometheus(address)

    return scrape


def test_the_rules_pass_their_tests_and_each_alert_fires_in_one():
    tests = ALERTS.with_name("alerts.test.yml")

    run("promtool", "test", "rules", tests)

    cases = [case for test in yaml.safe_load(tests.read_text())["tests"] for case in test["alert_rule_test"]]
    fired = {case["alertname"] for case in cases if case.get("exp_alerts")}
    assert fired == set(re.findall(r"alert: (\w+)", ALERTS.read_text()))


def test_composes_configuration_is_valid(tmp_path):
    for file in (ALERTS, ROOT / "deploy/compose/prometheus.yml"):
        (tmp_path / file.name).symlink_to(file)

    assert "rules found" in run("promtool", "check", "config", tmp_path / "prometheus.yml")


async def test_under_load_every_dashboard_query_has_data_and_faults_raise_their_alerts(rig, scrape):
    rig.model.script = lambda request: fail(503) if text_of(request["messages"][-1]) == "fail" else echo(request)
    await rig.serve_tools(look)
    llm = {"attempts": 2, "retry_wait_s": 0.01, "prices": {"input": 1, "output": 4}}
    first, second = [await rig.start(llm=llm) for _ in range(2)]
    prometheus = await scrape([first, second])

    async def chat(sender):
        for text in ("call look x", "call invented x", "fail", "long " * 500):
            await rig.ask(sender, text)
        await rig.ask(sender, type="compact")

    for wave in range(3):  # each is scraped before the next, so that there are rates
        await asyncio.gather(*(chat(f"sender{wave}-{n}") for n in range(20)))
        await prometheus.until('sum(natter_inputs_total{outcome="llm_unavailable"})', 20 * (wave + 1))
    rig.publish("chat", {"content": "from nobody"})
    await prometheus.until_alerts("NatterModelFailing", "NatterToolErrors", "NatterDeadLetters")
    run("promtool", "check", "metrics", stdin=(await rig.get(first, "/metrics"))[1])
    await rig.crash(second)
    await asyncio.gather(*(rig.answer(f"sender0-{n}", "again") for n in range(20)))
    for counter in ("natter_takeovers_total", "session_recovery_time_seconds_count"):
        await prometheus.until(f"count(sum(rate({counter}[5m])) > 0)", 1)

    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    assert queries
    assert [query for query in queries if not await prometheus.numbers(query)] == []
    await rig.crash(first)
    await prometheus.until_alerts("NatterDown", "NatterReplicaNotReady")


async def test_kedas_query_counts_each_waiting_or_running_input_once_and_no_approval(rig, scrape):
    scaler = render(autoscaling={"kind": "keda", "prometheusUrl": "http://prometheus"})["ScaledObject/natter"]
    query, gate = scaler["spec"]["triggers"][0]["metadata"]["query"], Gate()
    sections = {"tools": {"approval": ["look"]}, "limits": {"input_bytes": 100_000}}
    services = [await rig.start([gate.tool, look], **sections) for _ in range(2)]
    await until(lambda: all(service.ownership.owned >= 9 for service in services))
    prometheus = await scrape(services, namespace="shop")
    rig.send("ann", "call look x")
    await rig.event("tool_approval_requested")

    for n in range(60):
        rig.send(f"sender{n}", "call write x")

    await prometheus.until("max(natter_inbox_messages)", 60)  # the input of a parked run has left the inbox
    await prometheus.until(query, 60)
    assert await prometheus.numbers("max(natter_backlog) > 0") and gate.running
    gate.open.set()
    await prometheus.until(query, 0)
