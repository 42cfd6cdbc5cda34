"""The `audit` log event: who decided, commanded or erased what. It never holds a user's text or a call's arguments."""

import logging
from typing import Literal

import structlog

from natter.agent.events import Reply
from natter.protocol.inputs import Delete, Forget, Input, Open, Timer

Action = Literal["approval", "command", "erasure", "read"]
Authority = Literal["sender", "operator", "expiry", "retention", "natter"]

_UNFILTERED = structlog.make_filtering_bound_logger(logging.NOTSET)


def audit(action: Action, by: Authority, outcome: str, **names: object) -> None:
    """Call it once the fact is stored. The line is written at every `log.level`."""
    if structlog.is_configured():  # otherwise it would be printed among the output of a program that uses the library
        given = {key: value for key, value in names.items() if value is not None}
        structlog.wrap_logger(None, wrapper_class=_UNFILTERED).info(
            "audit", action=action, by=by, outcome=outcome, **given
        )


def authority_of(command: Input) -> Authority:
    """Who sent it, as far as natter can tell."""
    return "operator" if command.from_operator else "sender"


class CommandAudit:
    """Gives each operator's command and each erasure a line when its reply is stored, however long that takes."""

    def __init__(self) -> None:
        self._awaited: dict[str, tuple[Input, bool]] = {}

    def expect(self, new: Input, *, is_repeat: bool) -> None:
        """A repeat has a stored reply. It gets a line, since a crash may have come before the first one."""
        erases = isinstance(new.command, Delete | Forget)
        if erases or (new.from_operator and not isinstance(new.command, Open | Timer | None)):
            self._awaited.setdefault(new.id, (new, is_repeat))

    def replied(self, reply: Reply) -> None:
        """Call it for each reply, once that is stored."""
        for input_id in reply.in_reply_to if self._awaited else ():
            if awaited := self._awaited.pop(input_id, None):
                one, is_repeat = awaited
                assert one.command
                audit(
                    "erasure" if isinstance(one.command, Delete | Forget) else "command",
                    authority_of(one),
                    reply.error.code if reply.error else reply.status,
                    session_id=reply.sender_id,
                    thread_id=reply.thread_id,
                    command=one.command.__struct_config__.tag,
                    message_id=input_id,
                    repeat=is_repeat or None,
                )
