"""One `[[mcp]]` entry."""

from typing import Literal

from natter.agent.settings import Name, Seconds, Section, Subject


class McpSettings(Section, frozen=True, kw_only=True):
    name: Name
    subject: Subject
    timeout_s: Seconds = 180
    refresh_s: Seconds = 60
    envelope: Literal["none", "msghandler"] = "none"
