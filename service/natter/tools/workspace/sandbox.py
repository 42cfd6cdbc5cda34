"""Decides how a command is started: under bubblewrap, or bare if the operator accepts that."""

import os
import shutil
from pathlib import Path

import structlog

from natter.agent.errors import ConfigError, ToolError
from natter.tools.workspace.process import Launch, run_process
from natter.tools.workspace.settings import WorkspaceSettings

log = structlog.get_logger()

HOME = "/workspace"

_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8", "TERM": "dumb"}
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_TEMPORARY_BYTES = str(64 << 20)
_PROBE_S = 10


class Sandbox:
    def __init__(self, settings: WorkspaceSettings, root: Path) -> None:
        for shared in _SYSTEM:
            if root.is_relative_to(os.path.realpath(shared)):
                raise ConfigError(f"workspace.root: {root} is under {shared}, which every sender's commands can read")
        self._settings = settings
        self._bubblewrap = shutil.which("bwrap")
        self._works = False
        self._logged: str | None = None

    async def launch(self, command: str, folder: Path) -> Launch:
        """Raises a `ToolError` if the command may not run."""
        limits = f"ulimit -c 0 -f {self._settings.max_file_bytes // 1024}"
        shell = ["bash", "-c", f'{limits} && exec bash -c -- "$0"', command]
        if not (problem := await self.problem()):
            mount = ["--bind", str(folder), HOME, "--chdir", HOME]
            return Launch(self._confined(mount, shell), _ENVIRONMENT | {"HOME": HOME}, folder)
        if problem != self._logged:
            self._logged = problem
            log.warning("no_sandbox", error=problem, runs_unsandboxed=self._settings.allow_unsandboxed)
        if not self._settings.allow_unsandboxed:
            raise ToolError(f"The command was not run: {problem}, and workspace.allow_unsandboxed is off.")
        return Launch(shell, _ENVIRONMENT | {"HOME": str(folder)}, folder)

    async def problem(self) -> str | None:
        """Why there is no sandbox. Once one has worked, no later failure leads to running without it."""
        if self._works:
            return None
        if not self._bubblewrap:
            return "bubblewrap is not installed"
        probe = await run_process(Launch(self._confined([], ["true"]), _ENVIRONMENT, Path("/")), _PROBE_S, 300)
        self._works = self._works or probe.exit_code == 0
        said = " ".join(probe.output.decode(errors="replace").split())
        return None if self._works else f"bubblewrap cannot make a sandbox here ({said or 'it gave no reason'})"

    def _confined(self, mounts: list[str], command: list[str]) -> list[str]:
        """No `--new-session`: there is no terminal to protect, and the sandbox must stay in the process group."""
        assert self._bubblewrap
        return [
            self._bubblewrap,
            *("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent", "--hostname", "sandbox"),
            *[word for path in _SYSTEM for word in ("--ro-bind-try", path, path)],
            *("--proc", "/proc", "--dev", "/dev"),
            *[word for path in ("/tmp", "/dev/shm") for word in ("--size", _TEMPORARY_BYTES, "--tmpfs", path)],
            *mounts,
            *[word for path in ("/proc", "/dev", "/") for word in ("--remount-ro", path)],
            "--",
            *command,
        ]
