"""Finds the files in an operator's folder, and collects what is wrong with them."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from pathspec import GitIgnoreSpec

from natter.resources.document import read_text

_IGNORE_FILES = (".gitignore", ".ignore", ".fdignore")
_MAX_ENTRIES = 20_000
_MAX_DEPTH = 16


class Diagnostic(NamedTuple):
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


class Search:
    """Links are followed, even into dot folders: that is how Kubernetes mounts a ConfigMap."""

    def __init__(self) -> None:
        self.diagnostics: list[Diagnostic] = []
        self._entries_left = 0

    def files(self, root: Path, *, recursive: bool) -> list[Path]:
        """In the order of their names. Dot files, node_modules and what ignore files name are left out."""
        self._entries_left = _MAX_ENTRIES
        files = list(self._walk(root, [], recursive))
        if self._entries_left < 0:
            self.complain(root, f"only the first {_MAX_ENTRIES} files and folders were searched")
        return files

    def load(self, paths: Iterable[Path], read: Callable[[Path], N]) -> dict[str, N]:
        """By name, sorted. `read` raises `ValueError` for a bad file, which does not stop the rest."""
        found: dict[str, tuple[Path, N]] = {}
        for path in paths:
            try:
                item = read(path)
            except ValueError as error:
                self.complain(path, f"skipped: {error}")
                continue
            first, _ = found.setdefault(item.name, (path, item))
            if os.path.realpath(first) != os.path.realpath(path):
                self.complain(path, f"skipped: the name {item.name!r} is taken by {first}")
        return {name: found[name][1] for name in sorted(found)}

    def complain(self, path: Path, problem: str) -> None:
        self.diagnostics.append(Diagnostic(path, problem))

    def _walk(self, folder: Path, above: list[_Level], recursive: bool) -> Iterator[Path]:
        real_path = os.path.realpath(folder)
        if any(level.real_path == real_path for level in above):
            return
        names = self._names_in(folder, len(above))
        levels = [*above, _Level(folder, real_path, self._ignore_rules(folder, names))]
        for name in names:
            if name.startswith(".") or name == "node_modules":
                continue
            self._entries_left -= 1
            if self._entries_left < 0:
                return
            path = folder / name
            is_folder = os.path.isdir(path)  # noqa: PTH112 (`Path.is_dir` raises where permission is lacking)
            if _is_ignored(path, is_folder, levels):
                continue
            if not is_folder:
                yield path
            elif recursive:
                yield from self._walk(path, levels, recursive)

    def _names_in(self, folder: Path, depth: int) -> list[str]:
        if depth > _MAX_DEPTH:
            self.complain(folder, f"not searched: more than {_MAX_DEPTH} folders deep")
            return []
        try:
            return sorted(path.name for path in folder.iterdir())
        except OSError as error:
            self.complain(folder, f"not searched: {error.strerror}")
            return []

    def _ignore_rules(self, folder: Path, names: list[str]) -> GitIgnoreSpec:
        rules = GitIgnoreSpec([])
        for path in [folder / name for name in _IGNORE_FILES if name in names]:
            try:
                rules += GitIgnoreSpec.from_lines(read_text(path).split("\n"))
            except ValueError as error:
                self.complain(path, f"its patterns are not applied: {error}")
        return rules


def _is_ignored(path: Path, is_folder: bool, levels: list[_Level]) -> bool:
    """As in git, the nearest ignore file that has a say decides."""
    for level in reversed(levels):
        if level.ignored.patterns:
            verdict = level.ignored.check_file(path.relative_to(level.folder).as_posix() + "/" * is_folder).include
            if verdict is not None:
                return verdict
    return False
