"""Builds the Dockerfile with buildah, and runs the result as a container engine would."""

import json
import os
import ssl
from pathlib import Path

import psutil

from tests.deploy.programs import ROOT, TOOLS, run


class Image:
    def __init__(self, folder):
        self._buildah = ["buildah", "--storage-driver", "vfs", "--root", folder / "store", "--runroot", folder / "run"]
        self._make_base()
        isolation = ["--isolation", "chroot", "--network", "host"]
        self.buildah("build", *isolation, "--pull-never", "--build-arg", "BASE_IMAGE=base", "--tag", "natter", ROOT)
        self.config = json.loads(self.buildah("inspect", "--type", "image", "natter"))["OCIv1"]["config"]
        self.files = Path(self.buildah("mount", self.buildah("from", "--pull-never", "natter")))

    def buildah(self, *arguments):
        return run(*self._buildah, *arguments).strip()

    def command(self, *arguments, mounts=None, entrypoint=None, **variables):
        """As process 1 and the image's user, with no capabilities and a read-only root. The network is the host's."""
        config, (user, group) = self.config, self.config["User"].split(":")
        command = ["bwrap", "--bind", self.files, "/", "--dev", "/dev", "--proc", "/proc"]
        for target, source in (mounts or {}).items():
            command += ["--bind", source, target]
        command += ["--remount-ro", "/", "--chdir", config["WorkingDir"], "--clearenv"]
        for name, value in (dict(one.split("=", 1) for one in config["Env"]) | variables).items():
            command += ["--setenv", name, value]
        command += ["--unshare-pid", "--as-pid-1", "--die-with-parent"]
        command += ["setpriv", "--reuid", user, "--regid", group, "--clear-groups", "--inh-caps", "-all"]
        command += ["--pdeathsig", "keep"]
        return [*command, *(entrypoint or config["Entrypoint"]), *(arguments or config["Cmd"])]

    def _make_base(self):
        """pip in the image uses the index and the certificate authorities of this machine."""
        container = self.buildah("from", "scratch")
        self.buildah("copy", container, TOOLS / "base", "/")
        self.buildah("copy", container, ssl.get_default_verify_paths().cafile, "/etc/host-ca.crt")
        variables = {"PATH": "/usr/sbin:/usr/bin", "PIP_CERT": "/etc/host-ca.crt"}
        variables |= {name: os.environ[name] for name in ["PIP_INDEX_URL"] if name in os.environ}
        self.buildah("config", *(f"--env={name}={value}" for name, value in variables.items()), container)
        self.buildah("commit", "--rm", "--disable-compression", container, "base")


def process_one(container):
    [process] = psutil.Process(container.pid).children()
    return process


def volume(folder):
    """An empty folder that the image's user can write."""
    folder.mkdir()
    folder.chmod(0o1777)
    return folder
