"""The HTTP gateway in Compose and in the chart."""

import tomllib

import pytest

from natter.agent.settings import to_section
from natter.runtime.config import GatewayConfig, load_config
from tests.deploy.programs import Failed, compose, pod_of, render
from tests.gateways.http.door import ISSUER, Door, Provider
from tests.rig import text_of

LOGIN = {"jwks_url": "https://login.example.test/jwks.json", "issuer": ISSUER, "audience": "natter"}
ON = {"enabled": True, "config": LOGIN}


def sections_of(objects):
    return tomllib.loads(objects["ConfigMap/natter-gateway"]["data"]["natter.toml"])


def test_compose_passes_the_login_on_and_publishes_only_the_users_port_on_loopback():
    variables = {f"NATTER_GATEWAY__{key.upper()}": value for key, value in LOGIN.items()}
    service = compose("--profile", "gateway", **variables)["gateway"]

    settings = load_config(None, {name: one for name, one in service["environment"].items() if one}).gateway
    [port] = service["ports"]
    assert (settings.jwks_url, settings.listen) == (LOGIN["jwks_url"], f"0.0.0.0:{port['target']}")
    assert port["host_ip"] == "127.0.0.1" and "gateway" not in compose()


async def test_the_rendered_configuration_serves_and_has_none_of_the_replicas_secrets(rig):
    await rig.start()
    async with Provider() as provider, Door(rig, provider) as door:
        config = {"nats": {"url": rig.nats_url, "prefix": rig.prefix, "user": "natter"}, "limits": {"file_bytes": 5}}
        objects = render(config=config, gateway=ON | {"config": LOGIN | {"jwks_url": provider.url}})
        sections = sections_of(objects)
        assert to_section(sections, GatewayConfig).gateway.listen == ":8080"
        assert sections["nats"] == {"url": rig.nats_url, "prefix": rig.prefix}
        assert "envFrom" not in pod_of(objects["Deployment/natter-gateway"])["containers"][0]

        on_loopback = sections["gateway"] | {"listen": "127.0.0.1:0", "metrics_listen": "127.0.0.1:0"}
        await door.start(nats=sections["nats"], limits=sections["limits"], **on_loopback)

        assert (
            text_of((await door.request("POST", "/v1/threads/t/messages", body={"content": "hi"})).body) == "heard hi"
        )
        assert (await door.request("POST", "/v1/threads/t/files", data=b"123456")).status == 413


def test_the_ingress_leads_to_the_users_port_and_the_monitor_to_the_metrics():
    ingress = {"enabled": True, "host": "chat.example.test", "tlsSecret": "chat-tls", "annotations": {"a": "b"}}
    policy = {"enabled": True, "gatewayFrom": [{"namespaceSelector": {"matchLabels": {"role": "ingress"}}}]}
    objects = render(gateway=ON | {"ingress": ingress}, networkPolicy=policy, commonAnnotations={"owner": "shop"})
    route, service = objects["Ingress/natter-gateway"], objects["Service/natter-gateway"]["spec"]
    template = objects["Deployment/natter-gateway"]["spec"]["template"]
    ports = {port["name"]: port["containerPort"] for port in template["spec"]["containers"][0]["ports"]}
    reached = {port["name"]: ports[port["targetPort"]] for port in service["ports"]}

    backend = route["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]
    assert (backend["name"], reached[backend["port"]["name"]]) == ("natter-gateway", 8080)
    assert reached[objects["ServiceMonitor/natter"]["spec"]["endpoints"][0]["port"]] == 9464
    assert route["spec"]["tls"] == [{"hosts": ["chat.example.test"], "secretName": "chat-tls"}]
    assert route["metadata"]["annotations"] == {"a": "b", "owner": "shop"}
    assert service["selector"].items() <= template["metadata"]["labels"].items()
    assert not objects["Service/natter"]["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    assert template["spec"]["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"] == service["selector"]
    [rule] = objects["NetworkPolicy/natter-gateway"]["spec"]["ingress"]
    assert rule == {"ports": [{"port": 8080}], "from": policy["gatewayFrom"]}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"enabled": True}, "gateway.config.jwks_url"),
        (ON | {"config": LOGIN | {"development": True}}, "development"),
        (ON | {"nats": {"password": "hunter2"}}, "gateway.nats.password"),
        (ON | {"ingress": {"enabled": True}}, "gateway.ingress.host"),
    ],
)
def test_wrong_values_are_refused_by_name(values, named):
    with pytest.raises(Failed, match=named):
        render(gateway=values)
