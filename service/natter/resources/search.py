"""Finds the files in an operator's folder, and collects what is wrong with them."""

import contextlib
import os
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from pathspec import GitIgnoreSpec

from natter.resources.document import read_text

_IGNORE_FILES = (".gitignore", ".ignore", ".fdignore")
_MAX_ENTRIES = 20_000
_MAX_DEPTH = 16
# Where collections and other agents keep skills. Any other dot folder may be hidden on purpose, as `.old` is.
_DOT_FOLDERS = frozenset({".curated", ".experimental", ".system", ".agents", ".claude", ".codex", ".github"})
# Version control, the kubelet's copies of a ConfigMap, and what macOS adds to archives.
_BOOKKEEPING = re.compile(r"\.(git|hg|svn|jj)|\.[._].*|__MACOSX")

SKILL_FILE = "SKILL.md"


class Diagnostic(NamedTuple):
    """What became of a file or folder, and why."""

    path: Path
    problem: str


class _Named(Protocol):
    @property
    def name(self) -> str: ...


N = TypeVar("N", bound=_Named)


class _Level(NamedTuple):
    folder: Path
    real_path: str
    ignored: GitIgnoreSpec
    in_skill: bool


class Search:
    """Links are followed, even into dot folders: that is how Kubernetes mounts a ConfigMap.

    `diagnostics` are likely mistakes. `left_out` is what was passed over as the operator probably meant it to be.
    """

    def __init__(self) -> None:
        self.diagnostics: list[Diagnostic] = []
        self.left_out: list[Diagnostic] = []
        self._entries_left = self._peeks_left = 0

    def files(self, root: Path, *, recursive: bool) -> list[Path]:
        """In the order of their names. What is left out is reported if it may be, or hold, a skill or template."""
        self._entries_left = self._peeks_left = _MAX_ENTRIES
        files = list(self._walk(root, [], recursive))
        if self._entries_left < 0:
            self.warn(root, f"only the first {_MAX_ENTRIES} files and folders were searched")
        return files

    def load(self, paths: Iterable[Path], read: Callable[[Path], N]) -> dict[str, N]:
        """By name, sorted. `read` raises `ValueError` for a bad file, which does not stop the rest."""
        found: dict[str, tuple[Path, N]] = {}
        for path in paths:
            try:
                item = read(path)
            except ValueError as error:
                self.warn(path, f"skipped: {error}")
                continue
            first, _ = found.setdefault(item.name, (path, item))
            if os.path.realpath(first) != os.path.realpath(path):
                self.warn(path, f"skipped: the name {item.name!r} is taken by {first}")
        return {name: found[name][1] for name in sorted(found)}

    def warn(self, path: Path, problem: str) -> None:
        """Reports a likely mistake."""
        self.diagnostics.append(Diagnostic(path, problem))

    def leave_out(self, path: Path, reason: str) -> None:
        """Reports something that was passed over and need not be a mistake."""
        self.left_out.append(Diagnostic(path, f"skipped: {reason}"))

    def _walk(self, folder: Path, above: list[_Level], recursive: bool) -> Iterator[Path]:
        real_path = os.path.realpath(folder)
        if any(level.real_path == real_path for level in above):
            return
        names = self._names_in(folder, len(above))
        in_skill = SKILL_FILE in names or bool(above and above[-1].in_skill)
        levels = [*above, _Level(folder, real_path, self._ignore_rules(folder, names), in_skill)]
        for name in names:
            if _BOOKKEEPING.fullmatch(name):
                continue
            self._entries_left -= 1
            if self._entries_left < 0:
                return
            path = folder / name
            is_folder = os.path.isdir(path)  # noqa: PTH112 (`Path.is_dir` raises where permission is lacking)
            if self._skips(path, is_folder, levels, recursive):
                continue
            if is_folder:
                yield from self._walk(path, levels, recursive)
            else:
                yield path

    def _skips(self, path: Path, is_folder: bool, levels: list[_Level], recursive: bool) -> bool:
        is_hidden = path.name.startswith(".") and (levels[-1].in_skill or path.name not in _DOT_FOLDERS)
        is_surprise = False
        if _is_ignored(path, is_folder, levels):
            reason = "an ignore file names it"
        elif path.name == "node_modules":
            reason = "node_modules is not searched"
        elif is_folder and not recursive:
            reason, is_surprise = "subfolders are not searched; to load it, add it to resources.templates", True
        elif is_folder and is_hidden:
            reason, is_surprise = "its name starts with a dot; to load it, add it to resources.skills", True
        elif is_hidden:
            reason = "its name starts with a dot"
        else:
            return False
        if is_folder:
            wanted = (SKILL_FILE.lower(),) if recursive else (".md",)
            matters = any(name.lower().endswith(wanted) for name in self._peek(path))
        else:
            matters = path.name == SKILL_FILE or (len(levels) == 1 and path.suffix.lower() == ".md")
        if matters and is_surprise:
            self.warn(path, f"skipped: {reason}")
        elif matters:
            self.leave_out(path, reason)
        return True

    def _peek(self, folder: Path) -> Iterator[str]:
        """The names under a folder that is left out. This has its own limit, so that a `.venv` costs no skill."""
        folders = deque([str(folder)])
        while folders:
            with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
                for entry in entries:
                    if self._peeks_left <= 0:
                        self.leave_out(folder, "not searched, nor checked for skills or templates: too many files")
                        return
                    self._peeks_left -= 1
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    yield entry.name

    def _names_in(self, folder: Path, depth: int) -> list[str]:
        if depth > _MAX_DEPTH:
            self.warn(folder, f"not searched: more than {_MAX_DEPTH} folders deep")
            return []
        try:
            return sorted(path.name for path in folder.iterdir())
        except OSError as error:
            self.warn(folder, f"not searched: {error.strerror}")
            return []

    def _ignore_rules(self, folder: Path, names: list[str]) -> GitIgnoreSpec:
        rules = GitIgnoreSpec([])
        for path in [folder / name for name in _IGNORE_FILES if name in names]:
            try:
                rules += GitIgnoreSpec.from_lines(read_text(path).split("\n"))
            except ValueError as error:
                self.warn(path, f"its patterns are not applied: {error}")
        return rules


def lookup_name(name: str) -> str:
    """macOS may spell the é of a file name as two characters, where a keyboard types one."""
    return unicodedata.normalize("NFC", name)


def _is_ignored(path: Path, is_folder: bool, levels: list[_Level]) -> bool:
    """As in git, the nearest ignore file that has a say decides."""
    for level in reversed(levels):
        if level.ignored.patterns:
            verdict = level.ignored.check_file(path.relative_to(level.folder).as_posix() + "/" * is_folder).include
            if verdict is not None:
                return verdict
    return False
