import os
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from natter.testing.nats_server import free_port
from tests.programs import CACHE, from_conda


def llama_server():
    if program := os.environ.get("LLAMA_SERVER") or shutil.which("llama-server"):
        return program
    otherwise = "put llama.cpp's llama-server on PATH, name it in LLAMA_SERVER"
    return from_conda(CACHE / "llama.cpp", "llama.cpp=*=cpu*", otherwise=otherwise) / "llama-server"


def model_file():
    path = CACHE / "smollm2-135m-instruct.gguf"
    if not path.exists():
        from tests.real_model.convert import write_gguf

        CACHE.mkdir(parents=True, exist_ok=True)
        write_gguf(path)
    return path


@pytest.fixture(scope="session")
def llama_url(tmp_path_factory):
    pytest.importorskip("gguf", reason="run these with `make test-real-model`")
    port, log = free_port(), tmp_path_factory.mktemp("llama") / "server.log"
    command = [llama_server(), "--model", model_file(), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", "2048", "--parallel", "1", "--threads", "1"]
    command += ["--jinja", "--chat-template-file", Path(__file__).with_name("chat_template.jinja")]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 120
            while not is_healthy(port):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_healthy(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
