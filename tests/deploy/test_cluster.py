"""The chart on a real kube-apiserver with its controllers. There is no node, so pods are admitted and stay Pending."""

import contextlib
import json
import secrets
import time

import pytest
import trustme

from natter.testing.nats_server import free_port
from tests.deploy.programs import CHART, EXAMPLE, Failed, pod_of, run, running

EVERYTHING = {
    "fileSecrets": ["nats.tls"],
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"pool": "chat"},
    "tolerations": [{"key": "chat", "operator": "Exists"}],
    "podLabels": {"team": "shop"},
    "podAnnotations": {"note": "x"},
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "shop"}],
    "volumes": [{"name": "skills", "configMap": {"name": "skills"}}],
    "volumeMounts": [{"name": "skills", "mountPath": "/skills"}],
    "networkPolicy": {"enabled": True},
    "bridges": {
        "crm": {"url": "https://example.test/mcp", "headers": ["Authorization: Bearer ${T}"], "envSecrets": ["crm"]},
        "files": {"command": ["server", "--port", "1", "yes"], "passEnv": ["T"], "image": "example.test/files:1"},
    },
}
OTHERS_KINDS = [
    ("monitoring.coreos.com", "v1", "ServiceMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
    ("keda.sh", "v1alpha1", "ScaledObject"),
]


def eventually(condition):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with contextlib.suppress(Failed):
            if value := condition():
                return value
        time.sleep(0.5)
    return condition() or pytest.fail("not in time")


def definition(group, version, kind):
    """Takes any fields: the real definitions come with their operators."""
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{group}"},
        "spec": {"group": group, "names": names, "scope": "Namespaced", "versions": versions},
    }


class Cluster:
    def __init__(self, folder):
        self._variables = {"KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder / "cache")}

    def kubectl(self, *arguments, stdin=""):
        return run("kubectl", "--warnings-as-errors", *arguments, stdin=stdin, **self._variables)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output", "json"))

    def restricted_namespace(self, name):
        self.kubectl("create", "namespace", name)
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        self.kubectl("label", "namespace", name, *levels)
        self.kubectl("config", "set-context", "--current", "--namespace", name)

    def install(self, release, **values):
        """Also has the server refuse unknown fields and anything that it would warn of."""
        options = [release, CHART, *EXAMPLE, "--values", "-"]
        rendered = run("helm", "template", *options, stdin=json.dumps(values), **self._variables)
        run("helm", "upgrade", "--install", *options, stdin=json.dumps(values), **self._variables)
        strictly = ["--server-side", "--force-conflicts", "--validate=strict", "--dry-run=server"]
        self.kubectl("apply", *strictly, "--filename", "-", stdin=rendered)

    def pods(self, labels):
        return self.get("pods", "--selector", ",".join(f"{key}={value}" for key, value in labels.items()))["items"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, authority, token = tmp_path_factory.mktemp("cluster"), trustme.CA(), secrets.token_hex()
    port, etcd, peer = free_port(), f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    certificate, cluster = authority.issue_cert("127.0.0.1"), Cluster(folder)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={folder}/ca.pem"]
    cluster.kubectl("config", "set-cluster", "test", *server)
    cluster.kubectl("config", "set-credentials", "admin", f"--token={token}")
    cluster.kubectl("config", "set-context", "test", "--cluster=test", "--user=admin")
    cluster.kubectl("config", "use-context", "test")
    store = ["etcd", f"--data-dir={folder}/etcd", f"--listen-peer-urls={peer}"]
    store += [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
    api = ["kube-apiserver", f"--etcd-servers={etcd}", f"--secure-port={port}", "--bind-address=127.0.0.1"]
    api += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--authorization-mode=RBAC"]
    api += [f"--tls-cert-file={folder}/cert.pem", f"--tls-private-key-file={folder}/key.pem"]
    api += [f"--service-account-key-file={folder}/cert.pem", f"--service-account-signing-key-file={folder}/key.pem"]
    api += ["--service-account-issuer=test", f"--token-auth-file={folder}/tokens.csv"]
    controllers = ["kube-controller-manager", f"--kubeconfig={folder}/kubeconfig", "--secure-port=0"]
    controllers += ["--leader-elect=false", "--controllers=deployment,replicaset,serviceaccount,disruption"]
    with running(*store), running(*api):
        eventually(lambda: cluster.kubectl("get", "--raw", "/readyz"))
        for kind in OTHERS_KINDS:
            cluster.kubectl("create", "--filename", "-", stdin=json.dumps(definition(*kind)))
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        with running(*controllers):
            yield cluster


def test_every_pod_is_admitted_at_the_restricted_level_and_only_replicas_are_selected(cluster):
    cluster.restricted_namespace("all")

    cluster.install("shop", **EVERYTHING)

    eventually(lambda: len(cluster.pods({"app.kubernetes.io/instance": "shop"})) == 5)
    service = cluster.get("service/shop-natter")
    assert [pod["spec"]["containers"][0]["name"] for pod in cluster.pods(service["spec"]["selector"])] == ["natter"] * 3
    assert cluster.get("servicemonitor/shop-natter")["spec"]["selector"]["matchLabels"].items() <= (
        service["metadata"]["labels"].items()
    )
    eventually(lambda: cluster.get("pdb/shop-natter")["status"]["expectedPods"] == 3)
    [bridge] = pod_of(cluster.get("deployment/shop-natter-bridge-files"))["containers"]
    assert bridge["args"][-6:] == ["--env=T", "--", "server", "--port", "1", "yes"] and "envFrom" not in bridge


def test_that_level_does_refuse_a_weaker_pod(cluster):
    cluster.restricted_namespace("weak")

    with pytest.raises(Failed, match=r'PodSecurity "restricted.*allowPrivilegeEscalation'):
        cluster.install("natter", securityContext={"allowPrivilegeEscalation": True})

    eventually(lambda: "FailedCreate" in cluster.kubectl("get", "events"))
    assert cluster.get("pods")["items"] == []


def test_only_a_change_of_configuration_rolls_the_pods(cluster):
    cluster.restricted_namespace("rolls")
    cluster.install("natter")
    cluster.install("natter")
    assert cluster.get("deployment/natter")["metadata"]["generation"] == 1

    cluster.install("natter", config={"agent": {"max_turns": 5}})

    eventually(lambda: len(cluster.get("replicasets")["items"]) == 2)


@pytest.mark.parametrize(("kind", "resource"), [("hpa", "hpa"), ("keda", "scaledobject")])
def test_an_autoscaler_points_at_the_deployment(cluster, kind, resource):
    cluster.restricted_namespace(kind)

    cluster.install("natter", autoscaling={"kind": kind, "prometheusUrl": "http://prometheus:9090"})

    target = cluster.get(f"{resource}/natter")["spec"]["scaleTargetRef"]["name"]
    assert pod_of(cluster.get(f"deployment/{target}"))["containers"][0]["name"] == "natter"
