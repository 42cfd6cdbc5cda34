"""A call that takes several steps: it asks the user something, or works on as a task, and is then resumed."""

from typing import Any, Literal

from msgspec import Struct


class Question(Struct, frozen=True, omit_defaults=True):
    """What a tool server asks the user: to fill in the form that `schema` describes, or to visit `url`.

    `number` counts the questions of one call, from 1.
    """

    number: int
    server: str
    mode: Literal["form", "url"]
    message: str
    schema: dict[str, Any] | None = None
    url: str | None = None


class Answer(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The user's answer to a `Question`. `content` holds the form's values, and `number` says which one is meant."""

    action: Literal["accept", "decline", "cancel"]
    content: dict[str, Any] | None = None
    number: int | None = None


class Continuation(Struct, frozen=True, omit_defaults=True):
    """How a call that waits goes on. `state` is the tool's own: it is stored, and shown to nobody."""

    state: dict[str, Any]
    question: Question | None = None
    poll_s: float | None = None
    """Set for a task. It is polled while it has no question, and each of its steps is safe to repeat."""


class Resumption(Struct, frozen=True):
    """What a tool is given to take a call's next step or, with `abandoned`, to tell its server that none follows."""

    state: dict[str, Any]
    answer: Answer | None = None
    abandoned: bool = False
