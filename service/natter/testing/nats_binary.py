"""Finds a nats-server program: one that is installed, or else Debian's, unpacked into the user's cache."""

import getpass
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from natter.agent.errors import ConfigError

_OLDEST = (2, 10)
_STABLE_SUITE = "trixie"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_APT_TIMEOUT_S = 300
_HOW_TO_INSTALL = (
    "Install nats-server 2.10 or newer (`brew install nats-server`, or a release from nats.io/download) and put it "
    "on PATH or name it in NATS_SERVER; or start Docker and install natter's `docker` extra"
)


def find_nats_server() -> str:
    """The path of a program. `NatsServer` also tries Docker, between these two."""
    return installed_nats_server() or debian_nats_server()


def installed_nats_server() -> str | None:
    """What `NATS_SERVER` names, or else the one on PATH, if it is new enough."""
    for path in filter(None, [os.environ.get("NATS_SERVER"), shutil.which("nats-server")]):
        if problem := _problem_with(path):
            print(f"natter: not using {path}: {problem}", file=sys.stderr)
        else:
            return path
    return None


def debian_nats_server(suite: str = _STABLE_SUITE) -> str:
    """The program of a Debian suite: trixie has 2.10, forky the current one. Downloaded once, without root."""
    if not re.fullmatch(r"[a-z][a-z-]*", suite):
        raise ConfigError(f"{suite!r} is not the name of a Debian suite")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    program = cache / "natter" / suite / "nats-server"
    if not program.exists():
        try:
            _install_once(suite, program)
        except (OSError, subprocess.TimeoutExpired, ConfigError) as error:
            raise ConfigError(
                f"no nats-server found, and Debian's is not to be had: {error}. {_HOW_TO_INSTALL}"
            ) from None
    return str(program)


def _problem_with(path: str) -> str | None:
    try:
        output = subprocess.run([path, "--version"], capture_output=True, timeout=20, check=False).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"it does not run ({error})"
    version = re.search(rb"nats-server: v(\d+)\.(\d+)", output)
    if not version:
        return "it does not say that it is a nats-server"
    major, minor = int(version[1]), int(version[2])
    return f"version {major}.{minor} is older than 2.10" if (major, minor) < _OLDEST else None


def _install_once(suite: str, program: Path) -> None:
    if not (shutil.which("apt-get") and _KEYRING.exists()):
        raise ConfigError("this machine lacks apt-get or Debian's signing keys")
    import fcntl  # not on Windows

    program.parent.mkdir(parents=True, exist_ok=True)
    with (program.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if program.exists():
            return
        print(f"natter: fetching Debian {suite}'s nats-server into {program.parent}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=program.parent) as work:
            unpacked = _unpack(suite, Path(work))
            if problem := _problem_with(str(unpacked)):
                raise ConfigError(f"{suite}'s program will not do: {problem}")
            unpacked.replace(program)  # atomic, so the check outside the lock never sees half a file


def _unpack(suite: str, work: Path) -> Path:
    failure = ConfigError("apt's sources name no Debian mirror")
    for mirror in _mirrors(work):
        try:
            _download(mirror, suite, work)
        except ConfigError as error:
            failure = error
        else:
            _run(["dpkg-deb", "--extract", str(next(work.glob("*.deb"))), "files"], work)
            return work / "files/usr/sbin/nats-server"
    raise failure


def _mirrors(work: Path) -> list[str]:
    """The machine's own mirrors. A third party's repository that looks like one fails the signature check."""
    listed = _run(["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"], work)
    return [uri for uri in dict.fromkeys(listed.split()) if uri.rstrip("/").endswith(("/debian", "/debian.list"))]


def _download(mirror: str, suite: str, work: Path) -> None:
    """apt checks the index against Debian's keys and the package against the index. It writes only in `work`."""
    for folder in ("lists/partial", "none"):
        (work / folder).mkdir(parents=True, exist_ok=True)
    (work / "sources.list").write_text(f"deb [signed-by={_KEYRING} target=Packages] {mirror} {suite} main\n")
    (work / "apt.conf").write_text(f"""
        #clear APT::Update;
        APT::Update::Error-Mode "any";
        APT::Default-Release "";
        APT::Get::AllowUnauthenticated "false";
        Acquire::AllowInsecureRepositories "false";
        APT::Sandbox::User "{getpass.getuser()}";
        Dir::Etc::SourceList "{work}/sources.list";
        Dir::Etc::SourceParts "{work}/none";
        Dir::State::Lists "{work}/lists";
        Dir::Cache "{work}";
    """)
    apt = ["apt-get", "-qq", "--config-file", "apt.conf"]
    _run([*apt, "update"], work)
    _run([*apt, "download", f"nats-server/{suite}"], work)


def _run(command: list[str], work: Path) -> str:
    done = subprocess.run(
        command, cwd=work, capture_output=True, text=True, errors="replace", timeout=_APT_TIMEOUT_S, check=False
    )
    if done.returncode:
        raise ConfigError(f"{command[0]} failed: {' '.join(done.stderr.split())[-400:].rstrip('.')}")
    return done.stdout
