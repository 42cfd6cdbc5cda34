"""The terminal chat: lines go to the client, and what comes back goes to the screen."""

import asyncio
import collections
import contextlib
import os
import re
from collections.abc import AsyncGenerator, Coroutine, Sequence

from natter.agent import events
from natter.agent.errors import AgentError, NatterError, NoResponders
from natter.agent.events import Reply
from natter.agent.messages import DEFAULT_THREAD, ToolMessage, text_of
from natter.agent.state import LEFT_OPEN
from natter.cli import slash
from natter.cli.chat_text import call_text, note_for
from natter.cli.common import one_line, shortened
from natter.cli.forms import ACTIONS, Form
from natter.cli.screens import Screen
from natter.client.client import Client, MessageOptions
from natter.client.exchange import waiting_events
from natter.client.feed import Feed

_DECISIONS = {"y": True, "yes": True, "n": False, "no": False, "": False}
_PATH_AND_TEXT = re.compile(r"""(?P<quote>["'])?(?P<path>(?(quote).+?|\S+))(?(quote)(?P=quote))\s*(?P<text>.*)""")
_MAX_JOBS = 64


class Chat:
    """Each line starts a job. A listener shows the runs that no line started, such as those of schedules."""

    def __init__(self, client: Client, screen: Screen) -> None:
        self._client = client
        self._screen = screen
        self._jobs: set[asyncio.Task[None]] = set()
        self._listener: asyncio.Task[None] | None = None
        self._waits: dict[object, set[str]] = {}
        """The calls that each job waits for, other than questions. Such a job does not hold up the next line."""
        self._unasked_runs: collections.deque[str | None] = collections.deque(maxlen=_MAX_JOBS)
        self._questions: dict[str, events.ToolApprovalRequested] = {}
        self._denied: collections.deque[str] = collections.deque(maxlen=_MAX_JOBS)
        self._forms: dict[str, Form] = {}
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
            await self._cancel_jobs(keyboard, *ends)
        return not self._failed

    async def _cancel_jobs(self, *others: asyncio.Task[object]) -> None:
        for task in (tasks := [*others, *self._jobs, *filter(None, [self._listener])]):
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    async def _converse(self) -> None:
        await self._enter_thread()
        while (line := await self._screen.read()) is not None and line.strip() not in ("/quit", "/exit"):
            await self._take(line)
            if self._screen.takes_turns:
                await self._wait_for_turn()
        while self._screen.takes_turns and self._questions:
            self._screen.note("nobody is there to say yes")
            self._decide(approved=False)
            await self._wait_for_turn()

    async def _switch(self, thread_id: str) -> None:
        """What is under way in the thread that is left goes on in the service."""
        try:
            client = self._client.thread(thread_id) if thread_id else self._client
        except NatterError as error:
            self._report(error)
            return
        self._screen.note(f"you are in {one_line(client.thread_id or DEFAULT_THREAD)}")
        if thread_id:
            await self._cancel_jobs()
            self._client = client
            self._questions.clear()
            self._forms.clear()
            self._screen.drop_text()
            self._update()
            await self._enter_thread()

    async def _enter_thread(self) -> None:
        """Starts to listen, and says what is under way."""
        try:
            self._listener = asyncio.create_task(self._listen(await self._client.listen().__aenter__()))
            self._listener.add_done_callback(self._finish)
            state = await self._client.state()
        except NoResponders:
            self._screen.note("no replica is running; messages wait for one", "error")
        except NatterError as error:
            self._screen.note(str(error), "error")
        else:
            waiting = waiting_events(state)
            if state.run and state.run.message_ids and waiting:
                if any(map(_is_question, waiting)):
                    self._screen.note("an earlier message is waiting for your approval")
                # A known ID starts nothing, whatever the text.
                self._start(self._follow(self._client.stream("(sent again)", message_id=state.run.message_ids[0])))
                await self._wait_for_turn()
                return
            if state.run and state.run.message_ids:
                self._screen.note("an earlier message is still being answered: type to join it, or /abort")
            elif state.run:
                self._unasked_runs.append(state.run.id)
            for event in waiting:
                self._show_event(event)

    @property
    def _is_working(self) -> bool:
        return any(not self._waits.get(job) for job in self._jobs)

    async def _wait_for_turn(self) -> None:
        while self._is_working and not (self._questions or self._forms):
            self._changed.clear()
            await self._changed.wait()

    async def _take(self, line: str) -> None:
        name, _, rest = line.strip().partition(" ")
        if self._questions and line.strip().lower() in _DECISIONS:
            self._decide(_DECISIONS[line.strip().lower()])
        elif self._forms and (name in ACTIONS or name not in (*slash.COMMANDS, "/thread", "/resolve")):
            self._fill_in(line)
        elif name == "/continue":
            self._start(self._follow(self._client.stream_resume()))
        elif name in ("/image", "/file"):
            self._attach(name, rest)
        elif name == "/thread":
            await self._switch(rest.strip())
        elif name == "/resolve":
            self._start(self._resolve(rest.strip()))
        elif name in slash.COMMANDS:
            self._start(self._run_command(name, rest.strip()))
        elif name:  # also an unknown /name, which may be one of the service's prompt templates
            self._send(line)

    def _send(self, text: str, images: Sequence[str] = (), files: Sequence[str] = ()) -> None:
        options: MessageOptions = {"images": images, "files": files}
        if self._questions:
            self._questions.clear()
            options["mode"] = "steer"  # which refuses the calls that wait
        self._start(self._follow(self._client.stream(text, **options)))

    def _attach(self, name: str, rest: str) -> None:
        if found := _PATH_AND_TEXT.fullmatch(rest.strip()):
            paths = [os.path.expanduser(found["path"])]  # noqa: PTH111 (Path's can raise)
            self._send(found["text"], paths if name == "/image" else (), paths if name == "/file" else ())
        else:
            self._screen.note(f"usage: {name} PATH [TEXT]", "error")

    async def _run_command(self, name: str, rest: str) -> None:
        self._screen.note(await slash.run(self._client, name, rest))

    async def _resolve(self, rest: str) -> None:
        call_id, _, text = rest.partition(" ")
        if not text:
            self._screen.note(slash.usage("/resolve"), "error")
            return
        await self._client.resolve(call_id, text)
        for calls in self._waits.values():
            calls.discard(call_id)

    def _fill_in(self, line: str) -> None:
        call_id, form = next(iter(self._forms.items()))
        try:
            answer = form.take(line)
        except ValueError as error:
            self._screen.note(one_line(str(error)), "error")
            answer = None
        if not answer:
            self._screen.note(form.prompt, "question")
            return
        self._close_form(call_id)
        self._start(self._answer(call_id, form, answer))

    async def _answer(self, call_id: str, form: Form, answer: object) -> None:
        for calls in (waiting := [calls for calls in self._waits.values() if call_id in calls]):
            calls.discard(call_id)
        try:
            await self._client.resolve(call_id, answer)
        except NatterError as error:
            if getattr(error, "code", None) != "not_found":  # it is still open
                for calls in waiting:
                    calls.add(call_id)
                self._open_form(call_id, form)
            raise

    def _open_form(self, call_id: str, form: Form) -> None:
        self._forms[call_id] = form
        if call_id == next(iter(self._forms)):
            self._show_form()

    def _close_form(self, call_id: str) -> None:
        was_shown = call_id == next(iter(self._forms), None)
        self._forms.pop(call_id, None)
        if was_shown:
            self._show_form()

    def _show_form(self) -> None:
        if form := next(iter(self._forms.values()), None):
            self._screen.note(form.intro, "question")
            self._screen.note(form.prompt, "question")
        self._update()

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
            self._forms.clear()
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
        self._waits.pop(task, None)
        if not self._jobs:
            own = (None, *self._unasked_runs)  # the listener closes these
            self._questions = {key: one for key, one in self._questions.items() if one.run_id in own}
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
        elif self._forms:
            self._screen.status = "Enter keeps what is in brackets; /decline refuses, /cancel dismisses"
        elif self._is_working:
            self._screen.status = "working; type to steer, Ctrl-C to stop"
        else:
            self._screen.status = "a call is waiting; you can write on, or Ctrl-C to stop it" if self._jobs else ""
        self._changed.set()

    async def _follow(self, stream: AsyncGenerator[events.AnyEvent | Reply]) -> None:
        """Messages steered into one run all see its events; the first to do so shows them."""
        shows = True
        async with contextlib.aclosing(stream):
            async for item in stream:
                if not isinstance(item, Reply):
                    self._track_waits(item)
                    is_unasked = item.run_id in self._unasked_runs
                    if shows := not is_unasked and self._shown_by.setdefault(item.run_id, stream) is stream:
                        self._show_event(item)
                elif shows:
                    self._show_reply(item)

    def _track_waits(self, event: events.AnyEvent) -> None:
        calls = self._waits.setdefault(asyncio.current_task(), set())
        match event:
            case events.ToolCallWaiting() | events.ToolApprovalRequested(operator=True):
                calls.add(event.call_id)
            case events.ToolApprovalResolved():
                calls.discard(event.call_id)
            case events.TurnStart():
                calls.clear()
            case _:
                return
        self._update()

    async def _listen(self, feed: Feed) -> None:
        async with contextlib.aclosing(feed):
            async for update in feed:
                match item := update.item:
                    case Reply():
                        if item.cause or (item.run_id and item.run_id in self._unasked_runs):
                            self._show_reply(item)
                    case events.AgentStart(cause=events.Cause() as cause):
                        if item.run_id not in self._unasked_runs:
                            self._unasked_runs.append(item.run_id)
                            self._screen.note("a schedule is due" if cause.type == "schedule" else "a call has ended")
                        self._show_event(item)
                    case events.ToolApprovalResolved():
                        self._on_decision(item)
                    case _ if item.run_id and item.run_id in self._unasked_runs:
                        self._show_event(item)

    def _show_event(self, event: events.AnyEvent) -> None:
        screen = self._screen
        ended = event.message if isinstance(event, events.MessageEnd) else None
        if isinstance(ended, ToolMessage) and ended.details != LEFT_OPEN:
            self._close_form(ended.call_id)
        match event:
            case events.ToolCallWaiting(question=question) if question:
                self._open_form(event.call_id, Form(question))
            case events.MessageUpdate(kind="text"):
                screen.add_text(event.delta)
            case events.MessageEnd(role="assistant", message=message) if message:
                self._last_text = text_of(message.content)
                screen.end_text()
            case events.AgentStart():
                self._last_text = ""
                screen.drop_text()
            case events.LlmRetry():
                screen.drop_text()
                screen.note(f"trying the model again in {event.delay_s:.1f} s: {shortened(event.reason)}")
            case events.ToolApprovalRequested(operator=False) if event.call_id not in self._questions:
                self._questions[event.call_id] = event
                if len(self._questions) == 1:
                    self._ask()
            case events.ToolApprovalResolved():
                self._on_decision(event)
            case events.ToolExecutionStart() if event.call_id in self._denied:
                pass  # every call has this event, even one that does not run
            case _ if note := note_for(event):
                screen.note(note)

    def _on_decision(self, event: events.ToolApprovalResolved) -> None:
        if not event.approved:
            self._denied.append(event.call_id)
        self._close_question(event.call_id)

    def _ask(self) -> None:
        """Shows the whole call, however long: nobody should approve what they have not seen."""
        if question := next(iter(self._questions.values()), None):
            if question.reason:
                self._screen.note(one_line(question.reason))
            self._screen.note(f"allow {one_line(call_text(question))}? [y/N]", "question")
        self._update()

    def _close_question(self, call_id: str) -> None:
        was_shown = call_id == next(iter(self._questions), None)
        self._questions.pop(call_id, None)
        if was_shown:
            self._ask()

    def _show_reply(self, reply: Reply) -> None:
        if reply.id in self._shown_replies or (reply.result or {}).get("cleared"):  # /clear has said so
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
        elif reply.stop_reason == "paused":
            self._screen.note("the agent is paused; your message is stored")


def _is_question(event: events.AnyEvent) -> bool:
    return isinstance(event, events.ToolApprovalRequested) and not event.operator
