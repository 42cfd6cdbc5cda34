import asyncio
import sqlite3
from pathlib import Path

from natter.runtime.config import load_config
from natter.testing.nats_binary import find_nats_server
from natter.testing.nats_server import free_port
from tests.deploy.image import volume
from tests.deploy.programs import ROOT, answers, compose, run
from tests.rig import until


def configuration(**variables):
    environment = compose(**variables)["natter"]["environment"]
    return load_config(
        ROOT / "config/sommelier.toml", {name: one for name, one in environment.items() if one is not None}
    )


def test_monitoring_is_a_profile_ports_are_on_loopback_and_mounted_files_exist():
    services = compose("--profile", "monitoring")

    assert services.keys() - compose().keys() == {"prometheus", "grafana"}
    assert {port["host_ip"] for one in services.values() for port in one.get("ports", [])} == {"127.0.0.1"}
    mounts = [mount for one in services.values() for mount in one.get("volumes", []) if mount["type"] == "bind"]
    assert mounts and all(Path(mount["source"]).exists() and mount["read_only"] for mount in mounts)
    assert int(services["natter"]["stop_grace_period"].rstrip("s")) >= configuration().agent.drain_timeout_s + 5


def test_the_model_is_the_scripted_one_unless_another_is_set():
    real = configuration(NATTER_LLM__BASE_URL="https://example.test/v1", NATTER_LLM__MODEL="real").llm

    assert (configuration().llm.base_url, configuration().llm.model) == ("http://model:8080/v1", "scripted")
    assert (real.base_url, real.model) == ("https://example.test/v1", "real")


async def test_its_commands_and_files_make_a_wine_shop_with_two_replicas(image, start, tmp_path):
    """With no engine, each address of the Compose network becomes one on loopback."""
    services = compose()
    nats, monitor, model, *replicas = (f"127.0.0.1:{free_port()}" for _ in range(5))
    places = {"nats:4222": nats, "0.0.0.0:4222": nats, "127.0.0.1:8222": monitor, '"/data"': f'"{tmp_path}/data"'}
    places |= {"model:8080": model, "0.0.0.0:8080": model}

    def moved(text):
        for old, new in places.items():
            text = text.replace(old, new)
        assert "0.0.0.0" not in text
        return text

    def mounted(mount):
        path = tmp_path / Path(mount["source"]).name
        if mount["type"] == "bind" and Path(mount["source"]).is_dir():
            return mount["source"]
        if mount["type"] == "bind":
            path.write_text(moved(Path(mount["source"]).read_text()))
        return path if path.exists() else volume(path)

    def command(name, *arguments, **variables):
        service = services[name]
        mounts = {mount["target"]: mounted(mount) for mount in service.get("volumes", [])} | {"/tmp": temporary}
        variables |= {name: moved(one) for name, one in service.get("environment", {}).items() if one}
        return image.command(*(arguments or map(moved, service["command"])), mounts=mounts, **variables)

    temporary, is_ready = volume(tmp_path / "tmp"), services["natter"]["healthcheck"]["test"][1:]
    serve = [command("natter", NATTER_HTTP__LISTEN=listen) for listen in replicas]
    chat = command("natter", "chat")
    start(find_nats_server(), "--config", mounted(services["nats"]["volumes"][0]))
    await until(lambda: answers(moved(services["nats"]["healthcheck"]["test"][-1])))
    start(*command("cellar"))
    start(*command("model"))
    await until(lambda: (tmp_path / "cellar/shop.db").exists(), 60)
    for one in serve:
        start(*one)
    for listen in replicas:
        await until(lambda listen=listen: answers(f"http://{listen}/readyz"), 60)
        run(*image.command(*is_ready[1:-1], is_ready[-1].replace("127.0.0.1:9464", listen), entrypoint=is_ready[:1]))

    lines = "A red under 30?\nReserve two bottles of the first.\ny\nHow do I serve it?\n"
    said = await asyncio.to_thread(run, *chat, stdin=lines)

    assert "This is how we serve wine" in said
    assert services["natter"]["deploy"]["replicas"] == len(replicas)
    with sqlite3.connect(tmp_path / "cellar/shop.db") as shop:
        assert shop.execute("SELECT customer, bottles FROM reservations").fetchall() == [("natter", 2)], said
