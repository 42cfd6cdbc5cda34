import concurrent.futures
import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from natter.agent.errors import ConfigError
from natter.testing import nats_binary
from natter.testing.nats_binary import debian_nats_server, installed_nats_server

needs_apt = pytest.mark.skipif(
    not all(map(shutil.which, ["apt-get", "dpkg-deb", "gpg"])), reason="needs apt-get, dpkg-deb and gpg"
)


def program(folder, version):
    folder.mkdir(parents=True)
    path = folder / "nats-server"
    path.write_text(f"#!/bin/sh\necho 'nats-server: v{version}'\n")
    path.chmod(0o755)
    return str(path)


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True).stdout


@pytest.mark.parametrize(
    ("named", "on_path", "winner"),
    [
        ("2.10.0", "2.12.1", "named"),
        ("2.9.25", "2.10.1", "path"),
        ("2.9.25", "1.4.1", None),
        ("3.0.0", "2.9.0", "named"),
    ],
)
def test_the_first_program_that_is_new_enough_is_used(tmp_path, monkeypatch, named, on_path, winner):
    paths = {"named": program(tmp_path / "named", named), "path": program(tmp_path / "path", on_path)}
    monkeypatch.setenv("NATS_SERVER", paths["named"])
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    assert installed_nats_server() == paths.get(winner)


def test_a_program_that_is_passed_over_is_named_with_the_reason(tmp_path, monkeypatch, capsys):
    program(tmp_path / "path", "2.9.10")
    monkeypatch.setenv("NATS_SERVER", str(tmp_path / "missing"))
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    assert installed_nats_server() is None
    missing, old = capsys.readouterr().err.splitlines()
    assert "missing: it does not run" in missing
    assert "version 2.9 is older than 2.10" in old


def test_a_machine_without_apt_is_told_how_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(ConfigError, match=r"lacks apt-get.*Install nats-server 2\.10 or newer"):
        debian_nats_server()


def test_a_suite_is_a_plain_name():
    with pytest.raises(ConfigError, match="not the name of a Debian suite"):
        debian_nats_server("../trixie")


@pytest.fixture(scope="module")
def archive():
    """A signed repository with one package, and the keyring that vouches for it."""
    with tempfile.TemporaryDirectory() as folder:  # gpg's socket needs a short path
        root = Path(folder)
        architecture = run("dpkg", "--print-architecture").decode().strip()
        suite = root / "debian/dists/trixie"
        index = suite / f"main/binary-{architecture}/Packages"
        index.parent.mkdir(parents=True)
        program(root / "package/usr/sbin", "2.10.27")
        (root / "package/DEBIAN").mkdir(mode=0o755)
        control = f"Package: nats-server\nVersion: 1\nArchitecture: {architecture}\nDescription: a stand-in\n"
        (root / "package/DEBIAN/control").write_text(control)
        run("dpkg-deb", "--build", "package", "debian/nats.deb", cwd=root)
        package = (root / "debian/nats.deb").read_bytes()
        index.write_text(
            f"{control}Filename: nats.deb\nSize: {len(package)}\nSHA256: {hashlib.sha256(package).hexdigest()}\n"
        )
        (suite / "Release").write_text(
            f"Codename: trixie\nComponents: main\nArchitectures: {architecture}\nDate: Thu, 01 Jan 2015 00:00:00 UTC\n"
            f"SHA256:\n {hashlib.sha256(index.read_bytes()).hexdigest()} {index.stat().st_size}"
            f" {index.relative_to(suite)}\n"
        )
        gpg = ["gpg", "--homedir", folder, "--batch", "--passphrase", ""]
        try:
            run(*gpg, "--quick-generate-key", "archive", "ed25519")
            run(*gpg, "--clearsign", "--output", "InRelease", "Release", cwd=suite)
            (root / "keyring.gpg").write_bytes(run(*gpg, "--export"))
        finally:
            run("gpgconf", "--homedir", folder, "--kill", "gpg-agent")
        yield root


@pytest.fixture
def mirror(archive, tmp_path, monkeypatch):
    """A copy of the archive that apt takes for the machine's only source."""
    mirror = shutil.copytree(archive / "debian", tmp_path / "debian")
    (tmp_path / "sources.list").write_text(f"deb file:{mirror} bookworm main\n")
    (tmp_path / "status").touch()
    (tmp_path / "apt.conf").write_text(
        f'Dir {{ Etc "{tmp_path}"; State "{tmp_path}"; State::status "{tmp_path}/status"; Cache "{tmp_path}"; }};'
    )
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(nats_binary, "_KEYRING", archive / "keyring.gpg")
    return mirror


@needs_apt
def test_several_callers_at_once_share_one_download(mirror, capsys):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(debian_nats_server, ["trixie"] * 4))
    assert run(path) == b"nats-server: v2.10.27\n"
    assert capsys.readouterr().err.count("fetching") == 1


@needs_apt
def test_an_unsigned_mirror_is_refused(mirror, tmp_path):
    (mirror / "dists/trixie/InRelease").unlink()
    with pytest.raises(ConfigError, match="not signed"):
        debian_nats_server()
    assert not list((tmp_path / "cache").rglob("nats-server"))


@needs_apt
def test_a_package_that_differs_from_the_signed_index_is_refused(mirror):
    package = mirror / "nats.deb"
    package.write_bytes(package.read_bytes()[:-1] + b"!")
    with pytest.raises(ConfigError, match="apt-get failed"):
        debian_nats_server()
