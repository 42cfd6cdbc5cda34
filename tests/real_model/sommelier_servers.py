"""A private PostgreSQL server with pgvector, and all-MiniLM-L6-v2 on ONNX Runtime."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from natter.testing.nats_server import free_port
from tests.real_model.conftest import CACHE

# PostgreSQL refuses to run as root, and nobody else can read root's home.
_AS_USER = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
_INSTALLED = (Path("/var/cache/natter") if _AS_USER else CACHE) / "postgres"


def _programs():
    if folder := os.environ.get("POSTGRES_BIN"):
        return Path(folder)
    if not (_INSTALLED / "bin/initdb").exists():
        if not shutil.which("micromamba"):
            pytest.fail("name the bin folder of a PostgreSQL with pgvector in POSTGRES_BIN, or install micromamba")
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", _INSTALLED, "--override-channels"]
        subprocess.run([*create, "--channel", "conda-forge", "postgresql", "pgvector"], check=True)
    return _INSTALLED / "bin"


class Postgres:
    """On loopback, with the user `shop`."""

    def __init__(self, password):
        self._programs, self._password, self._port = _programs(), password, free_port()

    def url(self, database):
        return f"postgresql://shop:{self._password}@127.0.0.1:{self._port}/{database}"

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="natter-postgres-"))
        (self._folder / "password").write_text(self._password)
        for path in [self._folder, self._folder / "password"] if _AS_USER else []:
            shutil.chown(path, _AS_USER["user"])
        locale = ["--encoding=UTF8", "--locale=C.UTF-8"]
        self._run("initdb", "--username=shop", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", *locale)
        self.start()
        return self

    def __exit__(self, *_):
        try:
            self.crash()
        finally:
            shutil.rmtree(self._folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -c unix_socket_directories= -c fsync=off"
        self._run("pg_ctl", "start", "--log=log", "--options", options)

    def crash(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def _run(self, program, *arguments):
        command = [self._programs / program, *arguments, "--pgdata=data"]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **_AS_USER)
        assert done.returncode == 0, done.stderr


def load_minilm():
    """A function from texts to their vectors: the mean over each text's tokens."""
    onnxruntime = pytest.importorskip("onnxruntime", reason="run these with `make test-sommelier`")
    import numpy
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).compile()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)

    def embed(text):
        tokens = tokenizer.encode(text)
        ids = numpy.array([tokens.ids], numpy.int64)[:, : sum(tokens.attention_mask)]
        states = model.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})[0]
        return states[0].mean(axis=0).tolist()

    return lambda texts: [embed(text) for text in texts]
