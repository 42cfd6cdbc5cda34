"""The `[resources]` section."""

from natter.agent.settings import Name, Section


class ResourceSettings(Section, frozen=True, kw_only=True):
    """Folders. Where two files claim one name, the earlier wins."""

    skills: tuple[Name, ...] = ()
    templates: tuple[Name, ...] = ()
