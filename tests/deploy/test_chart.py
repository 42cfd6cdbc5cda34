"""What the chart renders, and natter running on it."""

import asyncio
import contextlib
import json
import re
import shutil
import tomllib

import pytest
import yaml

from natter.runtime.config import load_config
from natter.testing import call
from natter.testing.nats_binary import find_nats_server
from natter.testing.nats_server import free_port
from natter.version import __version__
from tests.deploy.image import volume
from tests.deploy.programs import CHART, EXAMPLE, ROOT, Failed, answers, pod_of, render, run, running
from tests.faults.fleet import can_place_a_stream
from tests.rig import Rig, until

NATS_VALUES = yaml.safe_load((ROOT / "deploy/helm/nats-values.yaml").read_text())


def toml_of(objects, name="natter"):
    return objects[f"ConfigMap/{name}"]["data"]["natter.toml"]


def test_it_lints_and_has_natters_version():
    run("helm", "lint", "--strict", CHART, *EXAMPLE)

    assert pod_of(render()["Deployment/natter"])["containers"][0]["image"] == f"example.test/natter:{__version__}"


def test_values_become_toml_with_their_types_and_text_intact(tmp_path):
    config = {
        "nats": {"url": ["nats://a:4222", "nats://b:4222"], "inbox_max_bytes": 8 << 30, "tls_first": False},
        "llm": {"temperature": 0, "prices": {"input": 1e-7}, "body": {"a.b": [{"seed": 1}], "stop": []}},
        "models": {"gpt 4.1": {"model": "4.1", "max_tokens": 1_000_000, "headers": {"X-Api-Key": ""}}},
        "agent": {"system_prompt": 'Say "é" <&> \\n {{ .Values }} 🍷\n  [llm]\n\t# no comment\n'},
        "mcp": [{"name": "a", "subject": "mcp.a"}, {"name": "b", "subject": "mcp.b", "timeout_s": 0.5}],
    }

    text = toml_of(render(config=config))

    parsed = tomllib.loads(text)
    for section, given in config.items():
        found = parsed[section] if section == "mcp" else {key: parsed[section][key] for key in given}
        assert json.dumps(found, sort_keys=True) == json.dumps(given, sort_keys=True)
    (tmp_path / "natter.toml").write_text(text)
    loaded = load_config(tmp_path / "natter.toml", {"NATTER_MODELS__GPT 4.1__HEADERS__X_API_KEY": "from a Secret"})
    assert loaded.models["gpt 4.1"].headers == {"X-Api-Key": "from a Secret"}


@pytest.mark.parametrize(("drain_s", "grace_s"), [(25, 30), (0, 5), (0.5, 6), (600, 605)])
def test_the_grace_period_follows_the_drain(drain_s, grace_s):
    pod = pod_of(render(config={"agent": {"drain_timeout_s": drain_s}})["Deployment/natter"])

    assert (pod["terminationGracePeriodSeconds"], pod["enableServiceLinks"]) == (grace_s, False)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"autoscaling": {"kind": "hpa", "maxReplicas": 17}}, r"above config.nats.partitions \(16\)"),
        ({"autoscaling": {"kind": "keda"}, "config": {"nats": {"partitions": 4}}}, r"partitions \(4\)"),
        ({"autoscaling": {"kind": "hpa", "minReplicas": 9}}, "minReplicas is above"),
        ({"autoscaling": {"kind": "keda", "minReplicas": 0}}, "minReplicas"),
        ({"autoscaling": {"kind": "keda"}}, "prometheusUrl"),
        ({"config": {"nats": {"token": "hunter2"}}}, "NATTER_NATS__TOKEN"),
        ({"config": {"nats": {"url": ["nats://a", "nats://ann:hunter2@b"]}}}, "config.nats.url"),
        ({"config": {"llm": {"headers": {"Authorization": "hunter2"}}}}, "config.llm.headers.Authorization"),
        ({"config": {"models": {"b": {"query": {"key": "hunter2"}}}}}, "config.models.b.query.key"),
        ({"bridges": {"a": {"command": ["a"], "nats": {"password": "hunter2"}}}}, "bridges.a.nats.password"),
        ({"bridges": {"a": {"command": ["a"], "url": "http://a"}}}, "bridges/a"),
        ({"env": [{"name": "NATTER_AGENT__DRAIN_TIMEOUT_S", "value": "99"}]}, "under config"),
        ({"config": {"http": {"listen": ":1"}}}, "config/http"),
        ({"config": {"llm": {"model": ""}}}, "config.llm.model"),
        ({"nameOverride": "Not A Name"}, "nameOverride"),
        ({"extraContainers": [{"name": "proxy"}]}, "image"),
        ({"autoscaling": {"prometheusMetadata": {"query": "1"}}}, "query"),
        ({"replicaCount": 2}, "replicaCount"),
    ],
)
def test_wrong_values_are_refused_by_name(values, named):
    with pytest.raises(Failed, match=named) as failure:
        render(**values)

    assert "hunter2" not in str(failure.value)


def test_an_autoscaler_may_have_a_replica_for_each_partition_and_owns_the_count():
    objects = render(autoscaling={"kind": "hpa", "maxReplicas": 16})

    assert objects["HorizontalPodAutoscaler/natter"]["spec"]["maxReplicas"] == 16
    assert "replicas" not in objects["Deployment/natter"]["spec"]


def test_init_containers_and_sidecars_join_the_pods_that_name_them():
    fetch, proxy = ({"name": name, "image": f"example.test/{name}"} for name in ("fetch", "proxy"))
    objects = render(
        initContainers=[fetch], extraContainers=[proxy], bridges={"a": {"command": ["a"], "extraContainers": [fetch]}}
    )

    replica, bridge = pod_of(objects["Deployment/natter"]), pod_of(objects["Deployment/natter-bridge-a"])
    assert (replica["initContainers"], replica["containers"][1:]) == ([fetch], [proxy])
    assert (bridge.get("initContainers"), bridge["containers"][1:]) == (None, [fetch])


@pytest.mark.parametrize(
    ("values", "name"), [({"nameOverride": "bot"}, "natter-bot"), ({"fullnameOverride": "bot"}, "bot")]
)
def test_an_overridden_name_is_used_throughout(values, name):
    objects = render(**values, autoscaling={"kind": "keda", "prometheusUrl": "http://prometheus"})

    assert {key.partition("/")[2] for key in objects} == {name}
    assert f'job="{name}"' in objects[f"ScaledObject/{name}"]["spec"]["triggers"][0]["metadata"]["query"]
    labels = objects[f"Deployment/{name}"]["spec"]["template"]["metadata"]["labels"]
    assert objects[f"Service/{name}"]["spec"]["selector"].items() <= labels.items()


def test_common_labels_go_everywhere_but_into_selectors():
    objects = render(commonLabels={"team": "shop", "app.kubernetes.io/name": "x"}, commonAnnotations={"owner": "shop"})

    deployment = objects["Deployment/natter"]["spec"]
    for metadata in [deployment["template"]["metadata"], *(one["metadata"] for one in objects.values())]:
        assert (metadata["labels"]["team"], metadata["labels"]["app.kubernetes.io/name"]) == ("shop", "natter")
    assert all(one["metadata"]["annotations"] == {"owner": "shop"} for one in objects.values())
    assert deployment["selector"] == render()["Deployment/natter"]["spec"]["selector"]


def test_relabelings_and_keda_s_login_are_passed_on():
    monitor = {
        "scrapeTimeout": "5s",
        "relabelings": [{"targetLabel": "cluster", "replacement": "eu"}],
        "metricRelabelings": [{"action": "labeldrop", "regex": "tool"}],
    }
    login = {"authenticationRef": {"name": "prometheus"}, "prometheusMetadata": {"authModes": "bearer"}}
    objects = render(serviceMonitor=monitor, autoscaling={"kind": "keda", "prometheusUrl": "http://prometheus"} | login)

    assert monitor.items() <= objects["ServiceMonitor/natter"]["spec"]["endpoints"][0].items()
    trigger = objects["ScaledObject/natter"]["spec"]["triggers"][0]
    assert (trigger["authenticationRef"], trigger["metadata"]["authModes"]) == ({"name": "prometheus"}, "bearer")


def test_no_source_for_metrics_lets_nobody_in():
    policy = render(networkPolicy={"enabled": True, "metricsFrom": []})["NetworkPolicy/natter"]["spec"]

    assert "Ingress" in policy["policyTypes"] and "ingress" not in policy


def test_its_rules_are_the_alerts_for_this_release_alone(tmp_path):
    spec = render(prometheusRule={"runbookUrl": "https://example.test/m"})["PrometheusRule/natter"]["spec"]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(spec))

    run("promtool", "check", "rules", tmp_path / "rules.yml")
    [plain] = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
    for ours, theirs in zip(spec["groups"][0]["rules"], plain["rules"], strict=True):
        assert ours["expr"].replace(', namespace="shop"', "") == theirs["expr"]
        assert ours["expr"].count('namespace="shop"') == ours["expr"].count("{") > 0
        assert ours["labels"] == theirs["labels"] | {"namespace": "shop", "job": "natter"}
        assert ours["annotations"]["runbook_url"] == f"https://example.test/m#{ours['alert'].lower()}"


@pytest.fixture
async def nats_cluster(tmp_path):
    """Three servers with what nats-values.yaml merges into the official chart's configuration, unquoted as it does."""
    config, secrets = NATS_VALUES["config"], {"STORE_KEY": "k" * 32, "TOKEN": "t0ken"}
    assert secrets.keys() <= NATS_VALUES["container"]["env"].keys()
    places = [[f"127.0.0.1:{free_port()}" for _ in range(3)] for _ in range(config["cluster"]["replicas"])]
    for n, (listen, route, monitor) in enumerate(places):
        server = config["merge"] | {"server_name": f"nats-{n}", "listen": listen, "http": monitor}
        server["cluster"] = {"name": "nats", "listen": route, "routes": [f"nats://{one[1]}" for one in places]}
        server["jetstream"] = config["jetstream"]["merge"] | {"store_dir": str(tmp_path / f"store/{n}")}
        (tmp_path / f"{n}.conf").write_text(re.sub(r'"<< (.*?) >>"', r"\1", json.dumps(server, indent=2)))
    for _ in range(6):
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        with contextlib.ExitStack() as servers:
            for n in range(len(places)):
                servers.enter_context(running(find_nats_server(), "--config", tmp_path / f"{n}.conf", **secrets))
            for *_, monitor in places:
                await until(lambda monitor=monitor: answers(f"http://{monitor}/healthz"), 60)
            if await can_place_a_stream(f"nats://{secrets['TOKEN']}@{places[0][0]}", len(places)):
                yield places[0][0], secrets["TOKEN"]
                return
    pytest.fail("the servers form no cluster")


async def test_the_rendered_pods_answer_through_a_bridge_on_an_encrypted_cluster(image, nats_cluster, start, tmp_path):
    address, token = nats_cluster
    bridge = {"command": ["python3", "/tmp/server.py"], "envSecrets": ["nats-login"]}
    secrets = {"nats-login": {"NATTER_NATS__TOKEN": token}, "model-key": {"OPENAI_API_KEY": "sk-from-a-secret"}}
    temporary = volume(tmp_path / "tmp")
    (temporary / "server.py").write_text((ROOT / "tests/mcp/sdk_server.py").read_text())

    def command(name, *arguments, **variables):
        [container] = pod_of(objects[f"Deployment/{name}"])["containers"]
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "natter.toml").write_text(toml_of(objects, name))
        environment = {one["name"]: one["value"] for one in container["env"]}
        for source in container["envFrom"]:
            environment |= secrets[source["secretRef"]["name"]]
        volumes = {"config": tmp_path / name, "tmp": temporary}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        return image.command(*(arguments or container["args"]), mounts=mounts, **environment | variables)

    async with Rig(f"nats://{token}@{address}", "natter") as rig:
        objects = render(config={"nats": {"url": address}, "llm": {"base_url": rig.model.url}}, bridges={"sum": bridge})
        replicas = [f"127.0.0.1:{free_port()}" for _ in range(objects["Deployment/natter"]["spec"]["replicas"])]
        doctor = command("natter", "doctor", "--config", "/etc/natter/natter.toml")
        for one in [command("natter", NATTER_HTTP__LISTEN=listen) for listen in replicas]:
            start(*one)
        start(*command("natter-bridge-sum"))
        for listen in replicas:
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                path = pod_of(objects["Deployment/natter"])["containers"][0][probe]["httpGet"]["path"]
                await until(lambda url=f"http://{listen}{path}": answers(url), 90)
        await until(lambda: _is_offered(rig, "add"), 60)
        assert "sum" in await asyncio.to_thread(run, *doctor)
        rig.model.script = [call("add", {"a": 20, "b": 22}), "done"]

        await rig.answer("ann", "confidential " * 20)

        assert "42" in str(rig.model.requests[-1]["messages"][-1])
        assert rig.model.headers[-1]["Authorization"] == "Bearer sk-from-a-secret"
        assert (await rig.js.info(rig.names.journal_stream)).config["num_replicas"] == 3
        folders = list(tmp_path.glob("store/*/**/NATTER_JOURNAL/msgs"))
        blocks = [file.read_bytes() for folder in folders for file in folder.glob("*.blk")]
        assert len(folders) == 3 and any(blocks) and not any(b"confidential" in block for block in blocks)


async def _is_offered(rig, tool):
    """The bridge may come up after the replicas."""
    await rig.answer("ann", "hi")
    await asyncio.sleep(1)
    return tool in str(rig.model.requests[-1].get("tools"))
