"""`natter schema`."""

import enum
from typing import Annotated

import typer


class Subject(enum.StrEnum):
    config = "config"
    protocol = "protocol"


def schema(subject: Annotated[Subject, typer.Argument(case_sensitive=False)] = Subject.config) -> None:
    """Print a JSON Schema, by default the configuration's."""
    import msgspec

    from natter.runtime.config import Config
    from natter.runtime.schema import protocol_schema, schema_of

    document = protocol_schema() if subject is Subject.protocol else schema_of(Config, "natter's configuration")
    print(msgspec.json.format(msgspec.json.encode(document)).decode())
