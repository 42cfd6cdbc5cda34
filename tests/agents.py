"""Helpers for tests of the library's `Agent`, against the scripted HTTP model."""

import asyncio

from natter import ToolMessage, tool
from natter.agent.messages import text_of


class Gate:
    """A tool whose calls wait until they are let through."""

    def __init__(self, name="write", **options):
        self.open = asyncio.Event()
        self.started, self.cancelled = [], []
        self.running = self.most_at_once = 0

        async def run(value: str) -> str:
            self.started.append(value)
            self.running += 1
            self.most_at_once = max(self.most_at_once, self.running)
            try:
                await self.open.wait()
            except asyncio.CancelledError:
                self.cancelled.append(value)
                raise
            finally:
                self.running -= 1
            return f"{name}({value})"

        self.tool = tool(run, name=name, description="Waits.", **options)


@tool(read_only=True)
async def look(value: str) -> str:
    """Looks."""
    return f"look({value})"


def results(agent):
    return [message for message in agent.state.messages if isinstance(message, ToolMessage)]


def result_texts(agent):
    return [text_of(message.content) for message in results(agent)]


def record(agent):
    events = []
    agent.subscribe(events.append)
    return events


def of_type(events, event_type):
    return [event for event in events if event.type == event_type]
