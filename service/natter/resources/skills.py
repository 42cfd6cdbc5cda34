"""Skills, by the Agent Skills convention, and how they are put to the model."""

import html
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from natter.resources.document import read_document
from natter.resources.search import SKILL_FILE, Search, lookup_name
from natter.tools.catalogue import LOAD_SKILL

_CONVENTIONAL_NAME = re.compile(r"[^\W_]+(-[^\W_]+)*")
_MISNAMED = re.compile(r"skills?(\.(md|markdown|txt))+", re.IGNORECASE)
_MAX_FILES_NAMED = 100


@dataclass(frozen=True, slots=True)
class Skill:
    """`files` are all that the model may read of `folder`. A skill that is not `listed` is for senders alone."""

    name: str
    description: str
    body: str
    listed: bool
    folder: Path
    files: tuple[str, ...]

    def instructions(self, *, name_files: bool) -> str:
        text = f'<skill name="{html.escape(self.name)}">\n{self.body or self.description}\n</skill>'
        if not (name_files and self.files):
            return text
        more = len(self.files) - _MAX_FILES_NAMED
        names = [*self.files[:_MAX_FILES_NAMED], *([f"and {more} more"] if more > 0 else [])]
        return f"{text}\nFiles of this skill, which {LOAD_SKILL} can read: {', '.join(names)}"


def find_skills(roots: Iterable[Path], search: Search) -> dict[str, Skill]:
    """By name. One under a dot folder comes last, so that it never takes the name of one in plain sight."""
    found: dict[Path, list[Path]] = {}
    hidden: set[Path] = set()
    for root in roots:
        if not (groups := _group(root, search.files(root, recursive=True), search)):
            search.leave_out(root, f"no {SKILL_FILE} was found under it")
        hidden |= {path for path in groups.keys() - found.keys() if "/." in f"/{path.relative_to(root).as_posix()}"}
        found |= groups
    return search.load(sorted(found, key=hidden.__contains__), lambda path: _read_skill(path, found[path], search))


def describe_skills(skills: Collection[Skill]) -> str:
    """For the system prompt."""
    if not skills:
        return ""
    lines = [
        f"Skills hold instructions for particular tasks. When a task fits a description below and you have the "
        f"{LOAD_SKILL} tool, load that skill before you begin.",
        "<available_skills>",
        *[
            f"<skill><name>{html.escape(skill.name)}</name>"
            f"<description>{html.escape(skill.description)}</description></skill>"
            for skill in skills
        ],
        "</available_skills>",
    ]
    return "\n".join(lines)


def _group(root: Path, files: list[Path], search: Search) -> dict[Path, list[Path]]:
    """Each skill's own file with its other files. A file belongs to the nearest SKILL.md above it."""
    owners = {path.parent: path for path in files if path.name == SKILL_FILE}
    groups: dict[Path, list[Path]] = {}
    for path in files:
        if owner := next((owners[folder] for folder in path.parents if folder in owners), None):
            groups.setdefault(owner, []).extend([] if path == owner else [path])
        elif path.parent == root and path.suffix.lower() == ".md":
            groups[path] = []
        else:
            _report_stray(path, search)
    return groups


def _report_stray(path: Path, search: Search) -> None:
    if _MISNAMED.fullmatch(path.name):
        search.warn(path, f"skipped: a skill's file must be named exactly {SKILL_FILE}")
    elif path.suffix.lower() in (".skill", ".zip"):
        search.warn(path, "skipped: archives are not read; unpack it")
    elif not os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises where permission is lacking)
        search.warn(path, "skipped: it is a broken link, or permission is lacking")
    elif path.suffix.lower() == ".md":
        search.leave_out(path, f"in a subfolder, only a {SKILL_FILE} makes a skill")


def _read_skill(path: Path, files: list[Path], search: Search) -> Skill:
    document = read_document(path)
    if not (description := document.prose("description", partial(search.warn, path))):
        raise ValueError("the front matter has no `description`")
    name = lookup_name(document.text("name", 64) or (path.parent.name if path.name == SKILL_FILE else path.stem))
    if " " in name or not name.isprintable() or not 0 < len(name) <= 64:
        raise ValueError(f"the name {name!r} must be one word of up to 64 characters")
    if name != name.lower() or not _CONVENTIONAL_NAME.fullmatch(name):
        search.warn(path, f"loaded, but the name {name!r} should be lower-case letters, digits and single hyphens")
    listed = not document.flag("disable-model-invocation")
    return Skill(name, description, document.body, listed, path.parent, tuple(_readable(path.parent, files, search)))


def _readable(folder: Path, files: list[Path], search: Search) -> Iterator[str]:
    top = os.path.realpath(folder)
    for path in files:
        if not Path(os.path.realpath(path)).is_relative_to(top):
            search.warn(path, "skipped: a link leads out of the skill's folder; copy the file into it")
        elif not (name := path.relative_to(folder).as_posix()).isprintable():
            search.warn(path, "skipped: its name has a character that cannot be printed")
        else:
            yield name
