"""Content that starts a run at a time, or at the times of a cron expression."""

import asyncio
import datetime
import time
import zoneinfo
from collections.abc import Callable
from typing import Any

import cronsim
from msgspec.structs import replace

from natter.agent.errors import AgentError
from natter.agent.text import cut, new_id, timestamp, well_formed
from natter.conversation.setup import Setup
from natter.protocol.inputs import Schedule, Timer
from natter.protocol.responses import ScheduleView
from natter.session.journal import Scheduled, Unscheduled
from natter.session.session import Session
from natter.session.state import State

_MAX_CONTENT_CHARS = 8000
_MAX_ID_CHARS = 256
_MAX_CRON_CHARS = 256
_LATEST_S = 10 * 366 * 86400
_OLDEST_S = 3600


class Scheduler:
    """A session's schedules, as an operator or the sender may change them. Methods raise `AgentError`."""

    def __init__(self, setup: Setup, session: Session, metadata: dict[str, Any] | None, *, by_sender: bool) -> None:
        self._setup, self._session, self._metadata, self._by_sender = setup, session, metadata, by_sender

    def schedule(self, command: Schedule, sent_at: float) -> dict[str, Any]:
        """Times count from `sent_at`, so a command that had to wait is not refused for it."""
        state, limit = self._session.state, self._setup.settings.max_schedules
        schedule_id = new_id() if command.schedule_id is None else command.schedule_id
        self._setup.require_format_2(state, "a schedule")
        if not 1 <= len(schedule_id) <= _MAX_ID_CHARS:
            raise _invalid(f"`schedule_id` has 1 to {_MAX_ID_CHARS} characters")
        if not command.content.strip():
            raise _invalid("`content` is empty")
        if len(command.content) > _MAX_CONTENT_CHARS:
            raise AgentError("too_large", f"a schedule's `content` has at most {_MAX_CONTENT_CHARS} characters")
        if (old := state.schedules.get(schedule_id)) and not self._may_change(old):
            raise _invalid("only an operator may replace that schedule")
        if not old and len(state.schedules) >= limit:
            raise AgentError("too_large", f"this thread has {limit} schedules already (agent.max_schedules)")
        next_at, zone = _first_time(command, sent_at), (command.timezone or "UTC") if command.cron else None
        note = Scheduled(schedule_id, command.content, next_at, command.cron, zone, self._by_sender, self._metadata)
        self._session.stage(note)
        return {"schedule_id": schedule_id, "next_at": timestamp(next_at)}

    def add(
        self, schedule_id: str, content: str, *, at: str | None, cron: str | None, timezone: str | None
    ) -> dict[str, Any]:
        # Models write "" for what they mean to leave out.
        command = Schedule(well_formed(content), at or None, cron or None, timezone or None, schedule_id)
        return self.schedule(command, time.time())

    def remove(self, schedule_id: str) -> None:
        if not (old := self._session.state.schedules.get(schedule_id)) or not self._may_change(old):
            raise AgentError("not_found", f"this thread has no schedule {cut(schedule_id, 100)!r}")
        self._session.stage(Unscheduled(schedule_id))

    def describe(self) -> list[ScheduleView]:
        schedules = self._session.state.schedules
        return [view for view in schedule_views(self._session.state) if self._may_change(schedules[view.schedule_id])]

    def _may_change(self, schedule: Scheduled) -> bool:
        return schedule.by_sender or not self._by_sender


class Alarm:
    """A timer in this process's memory, for a host that has no other."""

    def __init__(self, ring: Callable[[Timer], None]) -> None:
        self._ring = ring
        self._handle: asyncio.TimerHandle | None = None

    @property
    def is_set(self) -> bool:
        return self._handle is not None

    def set(self, at: float | None) -> None:
        if self._handle:
            self._handle.cancel()
        self._handle = None
        if at is not None:
            self._handle = asyncio.get_running_loop().call_later(max(0, at - time.time()), self._ring, Timer(at))


def after_firing(schedule: Scheduled) -> Scheduled | Unscheduled:
    """The next time is after now, so all that were missed fire once together."""
    try:
        if schedule.cron:
            now = max(time.time(), schedule.next_at)
            return replace(schedule, next_at=_next_time(schedule.cron, _zone(schedule.timezone), now))
    except AgentError:
        pass  # it has no further time, or its zone is no longer known
    return Unscheduled(schedule.schedule_id)


def schedule_views(state: State) -> list[ScheduleView]:
    return [
        ScheduleView(one.schedule_id, one.content, at, None if one.cron else at, one.cron, one.timezone)
        for one in sorted(state.schedules.values(), key=lambda one: one.next_at)
        for at in [timestamp(one.next_at)]
    ]


def _first_time(command: Schedule, now: float) -> float:
    zone = _zone(command.timezone)
    if (command.at is None) == (command.cron is None):
        raise _invalid("give either `at` or `cron`")
    if command.cron is not None:
        return _next_time(command.cron, zone, now)
    try:
        at = datetime.datetime.fromisoformat(str(command.at).strip().upper())
        if at.tzinfo is None and not command.timezone:
            raise _invalid("`at` needs an offset, as in 2030-05-01T09:00:00+02:00, or a `timezone`")
        seconds = at.replace(tzinfo=at.tzinfo or zone).timestamp()
    except (ValueError, OverflowError):
        raise _invalid("`at` is not an RFC 3339 time, such as 2030-05-01T09:00:00Z") from None
    if seconds < now - _OLDEST_S:
        raise _invalid(f"`at` is more than an hour in the past; it is now {timestamp(now)}")
    if seconds > now + _LATEST_S:
        raise _invalid("`at` is more than 10 years ahead")
    return seconds


def _next_time(cron: str, zone: datetime.tzinfo, after: float) -> float:
    if len(cron.split()) != 5 or len(cron) > _MAX_CRON_CHARS:
        raise _invalid("`cron` has five fields: minute, hour, day of the month, month and day of the week")
    try:
        times = (one.timestamp() for one in cronsim.CronSim(cron, datetime.datetime.fromtimestamp(after, zone)))
        return next(one for one in times if one > after)  # in the hour that repeats, a local time may be behind
    except cronsim.CronSimError as error:
        raise _invalid(f"`cron`: {error}") from None
    except StopIteration:
        raise _invalid("`cron` names no time to come") from None


def _zone(name: str | None) -> datetime.tzinfo:
    try:
        return zoneinfo.ZoneInfo(name or "UTC")
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise _invalid(f"`timezone`: {cut(str(name), 100)!r} is not an IANA time zone, such as Europe/Rome") from None


def _invalid(message: str) -> AgentError:
    return AgentError("invalid_message", message)
