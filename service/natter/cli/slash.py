"""The chat's slash commands that only have a result to report."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from natter.agent.events import Reply
from natter.agent.messages import DEFAULT_THREAD, text_of
from natter.cli.common import one_line, shortened
from natter.client.client import Client
from natter.protocol.responses import History
from natter.session.entries import MessageEntry

_HELP = """\
/image PATH [TEXT]   send a picture
/file PATH [TEXT]    send a PDF, or a text, Markdown, CSV or JSON file
/abort               stop the answer, as Ctrl-C does
/clear [MODE]        take back your waiting messages, or those of steer or follow_up
/continue            try again after an error
/reset               start a new conversation
/threads             your conversations, newest first
/thread NAME         go to a conversation, or start one
/resolve ID TEXT     answer a call that waits for you
/history             the latest messages, with their IDs
/navigate ID         go back to a message; the next one starts a branch
/label ID TEXT       mark a message
/name TEXT           name the conversation
/compact [HOW]       summarise older messages
/model NAME          choose a model
/thinking LEVEL      choose a thinking level
/tools NAME...       choose tools, or all, or none
/memory              what is remembered about you
/forget ID           erase one of those facts, or all
/state, /stats       the settings; the tokens used
/delete yes          erase all that is stored about you
/delete thread       erase this conversation
/quit                leave, as Ctrl-D does"""
_HISTORY_LINES = 30
_THREAD_LINES = 30


async def _help(client: Client, rest: str) -> str:
    return _HELP


async def _history(client: Client, rest: str) -> str:
    page = await client.history(latest=True)
    lines = _message_lines(page)
    while len(lines) < _HISTORY_LINES and page.has_more:
        page = await client.history(before=page.entries[0].id)
        lines = _message_lines(page) + lines
    return "\n".join(lines[-_HISTORY_LINES:]) or "no messages yet"


def _message_lines(page: History) -> list[str]:
    lines = []
    for entry in page.entries:
        if isinstance(entry, MessageEntry) and (text := text_of(entry.message.content)):
            label = f" [{page.labels[entry.id]}]" if entry.id in page.labels else ""
            lines.append(f"{entry.id}{label} {entry.message.role}: {shortened(text, 80)}")
    return lines


async def _threads(client: Client, rest: str) -> str:
    page, lines = await client.threads(_THREAD_LINES), []
    for thread in page.threads:
        mark = "*" if thread.thread_id == (client.thread_id or DEFAULT_THREAD) else "-"
        facts = [thread.name, thread.updated_at, "running" * thread.running, "waiting" * thread.waiting]
        lines.append(one_line(f"{mark} {thread.thread_id}: {', '.join(filter(None, facts))}"))
    return "\n".join(lines + ["and older ones"] * page.has_more) or "no conversations yet"


async def _memory(client: Client, rest: str) -> str:
    lines = [one_line(f"{one.id} {one.text}") for one in (await client.memories()).memories]
    return "\n".join(lines) or "nothing is remembered"


async def _clear(client: Client, mode: Any) -> str:
    reply = await client.clear(mode or None)
    return f"waiting messages cleared: {len((reply.result or {})['cleared'])}"


def _delete(client: Client, what: str) -> Awaitable[Reply]:
    if what == "thread":
        return client.thread(client.thread_id or DEFAULT_THREAD).delete()
    return client.sender(client.sender_id).delete()


def _label(client: Client, rest: str) -> Awaitable[Reply]:
    entry_id, _, label = rest.partition(" ")
    return client.label(entry_id, label)


def _tools(client: Client, rest: str) -> Awaitable[Reply]:
    return client.configure(tools="all" if rest == "all" else [] if rest == "none" else rest.split())


def _thinking(client: Client, level: Any) -> Awaitable[Reply]:
    """The service checks the level, and names those that it allows."""
    return client.configure(thinking_level=level)


COMMANDS: dict[str, Callable[[Client, str], Awaitable[str | msgspec.Struct]]] = {
    "/help": _help,
    "/abort": lambda client, _: client.abort(),
    "/clear": _clear,
    "/reset": lambda client, _: client.reset(),
    "/threads": _threads,
    "/history": _history,
    "/navigate": lambda client, rest: client.navigate(rest),
    "/label": _label,
    "/name": lambda client, rest: client.name(rest),
    "/compact": lambda client, rest: client.compact(rest or None),
    "/model": lambda client, rest: client.configure(model=rest),
    "/thinking": _thinking,
    "/tools": _tools,
    "/memory": _memory,
    "/forget": lambda client, rest: client.forget(all=True) if rest == "all" else client.forget(rest),
    "/state": lambda client, _: client.state(),
    "/stats": lambda client, _: client.stats(),
    "/delete": _delete,
}
_NEEDS_ARGUMENT = {"/navigate", "/label", "/name", "/model", "/thinking", "/tools", "/forget"}
_CHOICES = {"/delete": ("yes", "thread"), "/clear": ("", "steer", "follow_up")}


def usage(name: str) -> str:
    return "\n".join(f"usage: {line}" for line in _HELP.splitlines() if line.startswith(f"{name} "))


async def run(client: Client, name: str, rest: str) -> str:
    if (name in _NEEDS_ARGUMENT and not rest) or (name in _CHOICES and rest not in _CHOICES[name]):
        return usage(name)
    match outcome := await COMMANDS[name](client, rest):
        case str():
            return outcome
        case Reply(status="aborted"):
            return "stopped"
        case Reply() if name in ("/abort", "/reset") or not outcome.result:
            return "done"
    fields = outcome.result if isinstance(outcome, Reply) else msgspec.to_builtins(outcome)
    return ", ".join([f"{key}: {value}" for key, value in (fields or {}).items() if value not in (None, [])]) or "done"
