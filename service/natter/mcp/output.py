"""Checks a tool's result against its `outputSchema`."""

import functools
import itertools
from typing import Any

import structlog
from msgspec.structs import replace

from natter.agent.messages import Text
from natter.agent.text import cut
from natter.agent.tool import ToolResult
from natter.mcp import wire
from natter.mcp.results import read_result
from natter.tools.dialects import NormalisedSchema

log = structlog.get_logger()

_MAX_ERRORS = 5


class OutputSchema:
    """Compiled at the tool's first result, as most tools are never called."""

    def __init__(self, schema: Any, tool_name: str) -> None:
        self._schema, self._tool_name = wire.as_object(schema), tool_name

    def read(self, result: Any) -> ToolResult:
        """A result that breaks the schema becomes an error. Its content is kept, since the call has been made."""
        read = read_result(result)
        if (
            not self._schema
            or read.is_error
            or read.waits_for
            or not (problem := self._problem(wire.as_object(result)))
        ):
            return read
        log.warning("tool_output_invalid", tool_name=self._tool_name)
        warning = Text(f"The tool ran, but its result does not fit its output schema ({problem}). It said:\n")
        return replace(read, content=[warning, *read.content], is_error=True)

    def _problem(self, result: dict[str, Any]) -> str:
        if not self._compiled or wire.as_object(result.get("_meta")).get(wire.CUT):
            return ""
        if "structuredContent" not in result:
            return "it has no structuredContent"
        errors = itertools.islice(self._compiled.validator.iter_errors(result["structuredContent"]), _MAX_ERRORS)
        return "; ".join([cut(f"/{'/'.join(map(str, one.instance_path))}: {one.message}", 300) for one in errors])

    @functools.cached_property
    def _compiled(self) -> NormalisedSchema | None:
        try:
            return NormalisedSchema(self._schema)
        except ValueError:
            log.warning("tool_keywords_unchecked", tool_name=self._tool_name, keywords=["outputSchema"])
            return None
