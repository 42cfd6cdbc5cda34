"""Has pydantic check what is written for it. Nothing imports this module until a tool needs it."""

from typing import Any

import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticUndefined

from natter.agent.text import cut
from natter.tools.annotations import Requirements, description_in, is_pydantic_field, rewritten

_MAX_ERRORS = 5
_META_KEYS = ["gt", "ge", "lt", "le", "multiple_of", "pattern", "min_length", "max_length"]
_META_KEYS += ["title", "description", "examples"]


class _WithoutFieldTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # they repeat the name, and every request would pay for them


class PydanticParameter:
    """A parameter as the one field of a model. `field` is pydantic's or msgspec's. Raises `TypeError`."""

    def __init__(self, name: str, annotation: Any, field: Any) -> None:
        annotation = rewritten(annotation, _for_pydantic)
        if ignored := Requirements(annotation).msgspec:
            raise TypeError(f"it needs pydantic, which cannot enforce {ignored[0]}")
        try:
            self._model = pydantic.create_model("_ToolParameter", value=(annotation, _default(field)))
            [self._key] = self._model.model_json_schema()["properties"]
        except (pydantic.PydanticUserError, ValueError) as error:
            raise TypeError(f"pydantic: {_first_sentence(error)}") from error
        made = self._model.model_fields["value"]
        self.name: str = self._key if made.validation_alias else getattr(field, "name", None) or name
        self.required = made.is_required()

    def schema(self, prefix: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its JSON Schema, and the definitions that it refers to under the prefix."""
        template = f"#/$defs/{prefix}{{model}}"
        whole = self._model.model_json_schema(ref_template=template, schema_generator=_WithoutFieldTitles)
        return whole["properties"][self._key], whole.get("$defs", {})

    def convert(self, value: Any) -> Any:
        """The value as its type, or the default for `msgspec.UNSET`. Raises `ValueError`."""
        given = {} if value is msgspec.UNSET else {self._key: value}
        try:
            # As JSON, so that a strict model takes a date as a string.
            return vars(self._model.model_validate_json(msgspec.json.encode(given)))["value"]
        except pydantic.ValidationError as error:
            messages = [
                f"{one['msg']} - at `{'.'.join(map(str, one['loc'][1:]))}`" if one["loc"][1:] else one["msg"]
                for one in error.errors()[:_MAX_ERRORS]
            ]
            raise ValueError(cut("; ".join(messages), 2000)) from None


def _default(field: Any) -> Any:
    if is_pydantic_field(field):
        return field
    if callable(field.default_factory):
        return pydantic.Field(default_factory=field.default_factory)
    return PydanticUndefined if field.default is msgspec.NODEFAULT else field.default


def _for_pydantic(extra: Any) -> list[Any]:
    if description := description_in(extra):
        return [pydantic.Field(description=description)]
    if not isinstance(extra, msgspec.Meta) or extra.tz is not None:
        return [extra]
    given: dict[str, Any] = {key: getattr(extra, key) for key in _META_KEYS}
    given["json_schema_extra"] = extra.extra_json_schema
    return [pydantic.Field(**{key: value for key, value in given.items() if value is not None})]


def _first_sentence(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0]
