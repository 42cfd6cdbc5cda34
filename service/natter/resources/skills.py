"""Skills, by the Agent Skills convention, and how they are put to the model."""

import html
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from natter.resources.document import read_document
from natter.resources.search import Search
from natter.tools.catalogue import LOAD_SKILL

_SKILL_FILE = "SKILL.md"
_CONVENTIONAL_NAME = re.compile(r"[^\W_]+(-[^\W_]+)*")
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
    found = {path: files for root in roots for path, files in _group(root, search.files(root, recursive=True)).items()}
    return search.load(found, lambda path: _read_skill(path, found[path], search))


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


def _group(root: Path, files: list[Path]) -> dict[Path, list[Path]]:
    """Each skill's own file with its other files. A file belongs to the nearest SKILL.md above it."""
    owners = {path.parent: path for path in files if path.name == _SKILL_FILE}
    groups: dict[Path, list[Path]] = {}
    for path in files:
        if owner := next((owners[folder] for folder in path.parents if folder in owners), None):
            groups.setdefault(owner, []).extend([] if path == owner else [path])
        elif path.parent == root and path.suffix.lower() == ".md":
            groups[path] = []
    return groups


def _read_skill(path: Path, files: list[Path], search: Search) -> Skill:
    document = read_document(path)
    if not (description := document.text("description", 1024)):
        raise ValueError("the front matter has no `description`")
    name = document.text("name", 64) or (path.parent.name if path.name == _SKILL_FILE else path.stem)
    if " " in name or not name.isprintable() or not 0 < len(name) <= 64:
        raise ValueError(f"the name {name!r} must be one word of up to 64 characters")
    if name != name.lower() or not _CONVENTIONAL_NAME.fullmatch(name):
        search.complain(path, f"loaded, but the name {name!r} should be lower-case letters, digits and single hyphens")
    listed = not document.flag("disable-model-invocation")
    return Skill(name, description, document.body, listed, path.parent, _inside(path.parent, files))


def _inside(folder: Path, files: list[Path]) -> tuple[str, ...]:
    top = os.path.realpath(folder)
    inside = [path for path in files if Path(os.path.realpath(path)).is_relative_to(top)]
    return tuple(name for path in inside if (name := path.relative_to(folder).as_posix()).isprintable())
