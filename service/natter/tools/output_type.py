"""A Python type as the schema of a structured answer, and the answer as that type."""

from typing import Generic, TypeVar

from natter.agent.errors import AgentError, ConfigError, ToolError
from natter.agent.events import Reply
from natter.tools.dialects import Schema, subschemas
from natter.tools.signature import Signature

T = TypeVar("T")


class OutputType(Generic[T]):
    """Takes whatever a tool's parameter may be annotated with, and raises `ConfigError` for anything else."""

    def __init__(self, kind: type[T], output_schema: object) -> None:
        if output_schema is not None:
            raise TypeError("give `output` or `output_schema`, but not both")

        def answer(output: object) -> None: ...

        answer.__annotations__["output"] = kind
        try:
            self._signature = Signature(answer)
            self.schema = _of_only_parameter(self._signature.schema())
        except TypeError as error:
            raise ConfigError(str(error)) from None

    def read(self, reply: Reply) -> T:
        """Raises `AgentError` if the reply has no data, or the type itself refuses it."""
        if reply.stop_reason != "end_turn" and reply.data is None:
            raise AgentError("invalid_output", f"the run ended with no answer: its stop_reason is {reply.stop_reason}")
        if reply.truncated and reply.data is None:
            raise AgentError("too_large", "the answer does not fit in a NATS message")
        try:
            converted: T = self._signature.convert({"output": reply.data})["output"]
        except ToolError as error:
            raise AgentError("invalid_output", str(error).removeprefix("Invalid arguments: ")) from None
        return converted


def _of_only_parameter(whole: Schema) -> Schema:
    """With a class's own definition at the top, where providers want it."""
    schema, definitions = whole["properties"]["output"], dict(whole.get("$defs", {}))
    if reference := schema.get("$ref"):
        name = reference.rpartition("/")[2]
        schema = definitions[name] | {key: value for key, value in schema.items() if key != "$ref"}
        if not any(node.get("$ref") == reference for node in subschemas({"$defs": definitions})):
            del definitions[name]
    return dict(schema) | ({"$defs": definitions} if definitions else {})
