"""Audit lines for what an operator does on the command line."""

import contextlib
import getpass
from collections.abc import Iterator
from typing import Literal


@contextlib.contextmanager
def audited(
    command: str, action: Literal["command", "erasure"] = "command", **names: object
) -> Iterator[dict[str, object]]:
    """Yields the line's fields, and writes it at the end. A failure gets one too: part of the work may be done."""
    from natter.conversation.audit import audit

    user, outcome = None, "failed"
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    try:
        yield names
        outcome = "ok"
    finally:
        audit(action, "operator", outcome, command=command, user=user, **names)
