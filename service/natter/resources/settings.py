"""The `[resources]` section. The YAML parser and the rest are imported only if it names a folder."""

from typing import TYPE_CHECKING

from natter.agent.settings import Name, Section
from natter.tools.catalogue import Catalogue

if TYPE_CHECKING:
    from natter.resources.library import ResourceLibrary


class ResourceSettings(Section, frozen=True, kw_only=True):
    """Folders. Where two files claim one name, the earlier wins."""

    skills: tuple[Name, ...] = ()
    templates: tuple[Name, ...] = ()


def load_resources(settings: ResourceSettings, catalogue: Catalogue, max_result_chars: int) -> "ResourceLibrary | None":
    if not (settings.skills or settings.templates):
        return None
    from natter.resources.library import ResourceLibrary

    return ResourceLibrary(settings, catalogue, max_result_chars)
