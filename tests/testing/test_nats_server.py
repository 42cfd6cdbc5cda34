import pytest

from natter.agent.errors import ConfigError
from natter.bus.connection import Connection
from natter.testing import NatsServer
from natter.testing.nats_server import free_port


async def test_stored_data_outlives_a_kill_but_not_the_close():
    with NatsServer() as server:
        before = await Connection.open(server.url)
        await before.client.jetstream().add_stream(name="KEPT", subjects=["kept"])
        await before.close()
        server.kill()
        server.start()
        after = await Connection.open(server.url)
        assert (await after.client.jetstream().stream_info("KEPT")).config.subjects == ["kept"]
        await after.close()
    assert not server.folder.exists()


def test_a_wrong_configuration_is_reported_and_leaves_nothing():
    server = NatsServer(config="no_such_key: 1")
    with pytest.raises(RuntimeError, match="no_such_key"), server:
        pass
    assert not server.folder.exists()


def test_with_no_program_no_docker_and_no_apt_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.delenv("NATS_SERVER", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    with pytest.raises(ConfigError, match="Install nats-server"), NatsServer():
        pass


def test_a_free_port_is_not_handed_out_again_before_its_server_starts():
    assert len({free_port() for _ in range(500)}) == 500
