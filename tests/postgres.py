"""A private PostgreSQL server with pgvector."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from natter.testing.nats_server import free_port
from tests.programs import CACHE, from_conda

# PostgreSQL refuses to run as root, and nobody else can read root's home.
_AS_USER = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
_INSTALLED = (Path("/var/cache/natter") if _AS_USER else CACHE) / "postgres"


def programs():
    if folder := os.environ.get("POSTGRES_BIN"):
        return Path(folder)
    otherwise = "name the bin folder of a PostgreSQL with pgvector in POSTGRES_BIN"
    return from_conda(_INSTALLED, "postgresql", "pgvector", otherwise=otherwise)


class Postgres:
    """On loopback, with the user `shop`. `setting` is its one change to the defaults."""

    def __init__(self, password, setting="fsync=off"):
        self._programs, self._password, self._port, self._setting = programs(), password, free_port(), setting

    @property
    def pid(self):
        return int((self._folder / "data/postmaster.pid").read_text().split()[0])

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
        options = f"-h 127.0.0.1 -p {self._port} -c unix_socket_directories= -c {self._setting}"
        self._run("pg_ctl", "start", "--log=log", "--options", options)

    def crash(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def _run(self, program, *arguments):
        command = [self._programs / program, *arguments, "--pgdata=data"]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **_AS_USER)
        assert done.returncode == 0, done.stderr
