"""The skills and templates in use: the conversation's `Resources`, and the tool that loads a skill."""

import dataclasses
import fnmatch
import os
import posixpath
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import structlog

from natter.agent.callbacks import Callback
from natter.agent.errors import ConfigError, ToolError
from natter.agent.text import cut, well_formed
from natter.agent.tool import Tool, ToolResult
from natter.resources.search import Diagnostic, Search, lookup_name
from natter.resources.settings import ResourceSettings
from natter.resources.skills import Skill, describe_skills, find_skills
from natter.resources.templates import Template, find_templates
from natter.tools.catalogue import LOAD_SKILL, Catalogue
from natter.tools.python import tool
from natter.tools.workspace.folder import Folder
from natter.tools.workspace.pages import Offset, Skip, page_bytes, show

log = structlog.get_logger()

# Text that starts on a line of its own keeps its indentation.
_COMMAND = re.compile(r"/(\S+)(?:\s*\n|\s*)")
_MAX_FILE_BYTES = 16 << 20


class Contents(NamedTuple):
    """What the folders hold, and what was skipped or loaded with a warning."""

    skills: dict[str, Skill]
    templates: dict[str, Template]
    diagnostics: list[Diagnostic]
    left_out: list[Diagnostic]


def read_folders(settings: ResourceSettings) -> Contents:
    """Blocks. Raises a `ConfigError` if a folder is missing."""
    skill_roots, template_roots = _roots("skills", settings.skills), _roots("templates", settings.templates)
    search = Search()
    skills, templates = find_skills(skill_roots, search), find_templates(template_roots, search)
    return Contents(skills, templates, search.diagnostics, search.left_out)


def _roots(key: str, folders: tuple[str, ...]) -> list[Path]:
    roots = [Path(folder).expanduser().absolute() for folder in folders]
    for root in roots:
        if not (os.access(root, os.R_OK | os.X_OK) and root.is_dir()):
            raise ConfigError(f"resources.{key}: {root} is not a folder that can be read")
    return roots


def _find(skills: dict[str, Skill], name: str) -> Skill:
    if not (skill := skills.get(lookup_name(name))):
        raise ToolError(f"There is no skill {name[:100]!r}. The skills are: {cut(', '.join(skills), 2000)}")
    return skill


class ResourceLibrary:
    """Raises a `ConfigError` if a folder is missing. The catalogue has the tool while there is a skill to load."""

    def __init__(self, settings: ResourceSettings, catalogue: Catalogue, max_result_chars: int) -> None:
        # Made absolute now, so that a reload reads the same folders after a tool has changed the directory.
        self._settings = ResourceSettings(
            skills=tuple(map(str, _roots("skills", settings.skills))),
            templates=tuple(map(str, _roots("templates", settings.templates))),
        )
        self._catalogue, self._page_bytes = catalogue, page_bytes(max_result_chars)
        self._tool = tool(self._load_skill, name=LOAD_SKILL, label="Load skill", read_only=True)
        self._prompts: dict[tuple[str, tuple[str, ...]], str] = {}  # one for each agent
        self._use(read_folders(self._settings))

    async def reload(self) -> None:
        """Reads the folders again, on a thread. After an error, what was loaded before stays."""
        self._use(await Callback(read_folders)(self._settings))

    def extend_prompt(self, system_prompt: str, skills: tuple[str, ...] = ("*",)) -> str:
        if (key := (system_prompt, skills)) not in self._prompts:
            listing = describe_skills(self._matching(skills).values())
            self._prompts[key] = "\n\n".join(filter(None, [system_prompt, listing]))
        return self._prompts[key]

    def has_skill(self, name: str) -> bool:
        return name in self.skills

    def for_skills(self, loader: Tool, skills: tuple[str, ...]) -> Tool:
        async def prepare(arguments: dict[str, Any]) -> dict[str, Any]:
            checked = await loader.prepare(arguments)
            _find(self._matching(skills), checked["name"])
            return checked

        return dataclasses.replace(loader, prepare=prepare)

    def expand(self, text: str) -> str:
        if not (command := _COMMAND.match(text)):
            return text
        name, rest = lookup_name(command[1]), text[command.end() :]
        if name.startswith("skill:") and (skill := self.skills.get(name.removeprefix("skill:"))):
            return f"{skill.instructions(name_files=skill.name in self._listed)}\n\n{rest}".rstrip()
        filled = template.fill(rest) if (template := self.templates.get(name)) else ""
        return filled if filled.strip() else text  # providers refuse an empty message

    def describe_templates(self) -> list[tuple[str, str, str]]:
        return [(one.name, one.description, one.argument_hint) for one in self.templates.values()]

    def _matching(self, patterns: tuple[str, ...]) -> dict[str, Skill]:
        listed = self._listed.items()
        return {name: skill for name, skill in listed if any(fnmatch.fnmatchcase(name, one) for one in patterns)}

    def _use(self, contents: Contents) -> None:
        self.skills, self.templates = contents.skills, contents.templates
        listed = {name: skill for name, skill in self.skills.items() if skill.listed}
        self._listed = listed if self._catalogue.offer_skills(self._tool if listed else None) else {}
        self._prompts.clear()
        for path, problem in contents.diagnostics:
            log.warning("resource_problem", path=well_formed(str(path)), error=well_formed(problem))
        for path, reason in contents.left_out:
            log.info("resource_left_out", path=well_formed(str(path)), reason=reason)
        usage = {f"/{one.name} {one.argument_hint}".strip(): one.description for one in self.templates.values()}
        log.info("resources_loaded", skills=list(self.skills), templates=usage)

    def _load_skill(
        self,
        name: str,
        file: Annotated[str, "One of the skill's files, to read instead of its instructions"] = "",
        offset: Offset = 1,
        skip: Skip = 0,
    ) -> ToolResult:
        """Loads the instructions of one of the available skills, or a file that belongs to it."""
        skill, path = _find(self._listed, name), posixpath.normpath(file)
        if path in (".", "SKILL.md"):
            return show(skill.instructions(name_files=True).encode(), self._page_bytes, offset, skip)
        if path not in skill.files:
            raise ToolError(
                f"The skill has no file {file[:200]!r}. Its files: {cut(', '.join(skill.files), 2000) or 'none'}"
            )
        folder = Folder(skill.folder, _MAX_FILE_BYTES, os.path.realpath(skill.folder))
        return show(folder.read(path), self._page_bytes, offset, skip)
