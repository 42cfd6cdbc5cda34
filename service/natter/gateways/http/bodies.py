"""The bodies of requests. A field that is not listed is refused, so none can name a sender or a reply subject."""

import functools
import operator
from typing import TYPE_CHECKING, Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct

from natter.agent.text import new_id
from natter.protocol.inputs import Command, Mode

InputId = Annotated[str, Meta(min_length=1, max_length=256)]


class Message(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """`content` is text, or a list of parts as on NATS. A second message with the same `id` only fetches the reply."""

    content: str | list[dict[str, Any]]
    id: InputId | None = None
    mode: Mode | None = None
    metadata: dict[str, Any] | None = None
    client_tools: list[dict[str, Any]] | None = None
    output_schema: dict[str, Any] | None = None


def _with_id(command: type[Struct]) -> type[Struct]:
    return msgspec.defstruct(
        f"{command.__name__}Command",
        [("id", InputId | None, None)],
        bases=(command,),
        module=__name__,
        tag=command.__struct_config__.tag,
        frozen=True,
        omit_defaults=True,
        forbid_unknown_fields=True,
    )


if TYPE_CHECKING:
    CommandBody = Command
else:
    CommandBody = functools.reduce(operator.or_, map(_with_id, get_args(Command)))


def as_input(body: Struct) -> dict[str, Any]:
    """In the protocol's form, and with an ID."""
    return {"id": new_id(), **msgspec.to_builtins(body)}
