"""`natter schema`."""

import enum
from typing import Annotated

import typer


class Subject(enum.StrEnum):
    config = "config"
    protocol = "protocol"
    evals = "evals"


def schema(subject: Annotated[Subject, typer.Argument(case_sensitive=False)] = Subject.config) -> None:
    """Print a JSON Schema, by default the configuration's."""
    import msgspec

    from natter.evals.cases import Suite
    from natter.runtime.config import Config
    from natter.runtime.schema import protocol_schema, schema_of

    files = {Subject.config: (Config, "natter's configuration"), Subject.evals: (Suite, "natter's evals")}
    document = schema_of(*files[subject]) if subject in files else protocol_schema()
    print(msgspec.json.format(msgspec.json.encode(document)).decode())
