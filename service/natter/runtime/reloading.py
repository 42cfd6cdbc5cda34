"""Reads the skills and templates again when asked to, and tells the sessions in memory."""

import asyncio
from typing import TYPE_CHECKING

import structlog

from natter.agent.events import ResourcesUpdate
from natter.agent.text import describe
from natter.runtime.sessions import Sessions

if TYPE_CHECKING:
    from natter.resources.shelf import Shelf

log = structlog.get_logger()


async def reload_on_request(wanted: asyncio.Event, shelf: "Shelf | None", sessions: Sessions) -> None:
    while await wanted.wait():
        wanted.clear()
        if not shelf:
            log.info("nothing_to_reload")
            continue
        try:
            await shelf.reload()
        except Exception as error:
            log.error("resources_not_reloaded", error=describe(error))
            continue
        skills, templates = list(shelf.skills), list(shelf.templates)
        for actor in list(sessions.actors.values()):
            actor.tell(ResourcesUpdate(skills, templates))
            await asyncio.sleep(0)
