"""The terminal chat: lines go to the client, and what comes back goes to the screen."""

import asyncio
import collections
import contextlib
import os
import re
from collections.abc import AsyncGenerator, Coroutine, Sequence

import msgspec

from natter.agent import events
from natter.agent.errors import AgentError, NatterError, NoResponders
from natter.agent.events import Reply
from natter.agent.messages import ToolMessage, text_of
from natter.cli import slash
from natter.cli.common import escaped, one_line, shortened
from natter.cli.screens import Screen
from natter.client.client import Client, MessageOptions

_DECISIONS = {"y": True, "yes": True, "n": False, "no": False, "": False}
_PATH_AND_TEXT = re.compile(r"""(?P<quote>["'])?(?P<path>(?(quote).+?|\S+))(?(quote)(?P=quote))\s*(?P<text>.*)""")
_MAX_JOBS = 64


class Chat:
    def __init__(self, client: Client, screen: Screen) -> None:
        self._client = client
        self._screen = screen
        self._jobs: set[asyncio.Task[None]] = set()
        self._questions: dict[str, events.ToolApprovalRequested] = {}
        self._shown_by: dict[str | None, object] = {}
        self._shown_replies: collections.deque[str] = collections.deque(maxlen=_MAX_JOBS)
        self._last_text = ""
        self._changed = asyncio.Event()
        self._leaving = asyncio.Event()
        self._aborting = False
        self._failed = False

    async def run(self) -> bool:
        """Says whether everything went through. A run under way at the end goes on in the service."""
        keyboard = asyncio.create_task(self._screen.run(self._interrupt))
        ends = [asyncio.create_task(self._converse()), asyncio.create_task(self._leaving.wait())]
        try:
            done, _ = await asyncio.wait([keyboard, *ends], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in (tasks := [keyboard, *ends, *self._jobs]):
                task.cancel()
            await asyncio.wait(tasks)
        return not self._failed

    async def _converse(self) -> None:
        await self._say_what_is_under_way()
        while (line := await self._screen.read()) is not None and line.strip() not in ("/quit", "/exit"):
            self._take(line)
            if self._screen.takes_turns:
                await self._wait_for_turn()
        while self._screen.takes_turns and self._questions:
            self._screen.note("nobody is there to say yes")
            self._decide(approved=False)
            await self._wait_for_turn()

    async def _say_what_is_under_way(self) -> None:
        try:
            state = await self._client.state()
        except NoResponders:
            self._screen.note("no replica is running; messages wait for one", "error")
        except NatterError as error:
            self._screen.note(str(error), "error")
        else:
            if state.run and state.pending_approvals:
                self._screen.note("an earlier message is waiting for your approval")
                # A known ID starts nothing, whatever the text.
                self._start(self._follow(self._client.stream("(sent again)", message_id=state.run.message_ids[0])))
                await self._wait_for_turn()
            elif state.running:
                self._screen.note("an earlier message is still being answered: type to join it, or /abort")

    async def _wait_for_turn(self) -> None:
        while self._jobs and not self._questions:
            self._changed.clear()
            await self._changed.wait()

    def _take(self, line: str) -> None:
        name, _, rest = line.strip().partition(" ")
        if self._questions and line.strip().lower() in _DECISIONS:
            self._decide(_DECISIONS[line.strip().lower()])
        elif name == "/continue":
            self._start(self._follow(self._client.stream_resume()))
        elif name == "/image":
            self._send_image(rest)
        elif name in slash.COMMANDS:
            self._start(self._run_command(name, rest.strip()))
        elif name:  # also an unknown /name, which may be one of the service's prompt templates
            self._send(line)

    def _send(self, text: str, images: Sequence[str] = ()) -> None:
        options: MessageOptions = {"images": images}
        if self._questions:
            self._questions.clear()
            options["mode"] = "steer"  # which refuses the calls that wait
        self._start(self._follow(self._client.stream(text, **options)))

    def _send_image(self, rest: str) -> None:
        if found := _PATH_AND_TEXT.fullmatch(rest.strip()):
            self._send(found["text"], [os.path.expanduser(found["path"])])  # noqa: PTH111 (Path's can raise)
        else:
            self._screen.note("usage: /image PATH [TEXT]", "error")

    async def _run_command(self, name: str, rest: str) -> None:
        self._screen.note(await slash.run(self._client, name, rest))

    def _decide(self, approved: bool) -> None:
        call_id = next(iter(self._questions))
        self._close_question(call_id)
        self._start(self._approve(call_id, approved))

    async def _approve(self, call_id: str, approved: bool) -> None:
        reply = await self._client.approve(call_id, approved)
        if reply.result and reply.result["approved"] != approved:
            self._screen.note("too late: that had been decided otherwise", "error")

    def _interrupt(self) -> None:
        if self._aborting or not self._jobs:
            self._leaving.set()
        else:
            self._aborting = True
            self._questions.clear()
            self._start(self._abort())

    async def _abort(self) -> None:
        try:
            await self._client.abort()
        finally:
            self._aborting = False

    def _start(self, job: Coroutine[None, None, None]) -> None:
        if len(self._jobs) >= _MAX_JOBS and not self._aborting:
            job.close()
            self._screen.note(f"not sent: {_MAX_JOBS} messages are still waiting for replies", "error")
            return
        task = asyncio.create_task(job)
        self._jobs.add(task)
        task.add_done_callback(self._finish)
        self._update()

    def _finish(self, task: asyncio.Task[None]) -> None:
        self._jobs.discard(task)
        if not self._jobs:
            self._questions.clear()
            self._shown_by.clear()
        self._update()
        error = None if task.cancelled() else task.exception()
        if isinstance(error, BrokenPipeError):
            self._leaving.set()
        elif error:
            self._report(error)

    def _report(self, error: BaseException | events.Failure) -> None:
        self._failed = True
        cause = f"{error.message} ({error.code})" if isinstance(error, AgentError | events.Failure) else error
        self._screen.note(f"error: {cause}", "error")

    def _update(self) -> None:
        if self._aborting:
            self._screen.status = "stopping; Ctrl-C again leaves"
        elif self._questions:
            self._screen.status = "y allows it; n or any other message refuses"
        else:
            self._screen.status = "working; type to steer, Ctrl-C to stop" if self._jobs else ""
        self._changed.set()

    async def _follow(self, stream: AsyncGenerator[events.AnyEvent | Reply]) -> None:
        """Messages steered into one run all see its events; the first to do so shows them."""
        shows = True
        async with contextlib.aclosing(stream):
            async for item in stream:
                if not isinstance(item, Reply):
                    if shows := self._shown_by.setdefault(item.run_id, stream) is stream:
                        self._show_event(item)
                elif shows:
                    self._show_reply(item)

    def _show_event(self, event: events.AnyEvent) -> None:
        screen = self._screen
        match event:
            case events.MessageUpdate(kind="text"):
                screen.add_text(event.delta)
            case events.MessageEnd(role="assistant", message=message) if message:
                self._last_text = text_of(message.content)
                screen.end_text()
            case events.MessageEnd(message=ToolMessage(is_error=True) as result):
                screen.note(f"{result.tool_name} failed: {shortened(text_of(result.content))}")
            case events.AgentStart():
                self._last_text = ""
                screen.drop_text()
            case events.LlmRetry():
                screen.drop_text()
                screen.note(f"trying the model again in {event.delay_s:.1f} s: {shortened(event.reason)}")
            case events.ToolExecutionStart():
                screen.note(f"tool: {shortened(_call(event.tool_name, event.arguments))}")
            case events.ToolExecutionUpdate() if event.message:
                screen.note(f"{event.tool_name}: {shortened(event.message)}")
            case events.ToolApprovalRequested() if event.call_id not in self._questions:
                self._questions[event.call_id] = event
                if len(self._questions) == 1:
                    self._ask()
            case events.ToolApprovalResolved():
                self._close_question(event.call_id)
            case events.Compacted():
                screen.note(f"older history was summarised: {event.tokens_before} to {event.tokens_after} tokens")

    def _ask(self) -> None:
        """Shows the whole call, however long: nobody should approve what they have not seen."""
        if question := next(iter(self._questions.values()), None):
            self._screen.note(f"allow {one_line(_call(question.tool_name, question.arguments))}? [y/N]", "question")
        self._update()

    def _close_question(self, call_id: str) -> None:
        was_shown = call_id == next(iter(self._questions), None)
        self._questions.pop(call_id, None)
        if was_shown:
            self._ask()

    def _show_reply(self, reply: Reply) -> None:
        if reply.id in self._shown_replies:
            return
        self._shown_replies.append(reply.id)
        if reply.text and reply.text != self._last_text and not reply.truncated:
            self._screen.drop_text()
            self._screen.add_text(reply.text)
        if reply.kind != "refusal":
            self._screen.end_text()
            self._last_text = ""
        if reply.error:
            self._report(reply.error)
        elif reply.status == "aborted":
            self._screen.note("stopped")


def _call(tool_name: str, arguments: object) -> str:
    return f"{tool_name} {escaped(msgspec.json.format(msgspec.json.encode(arguments), indent=0).decode())}"
