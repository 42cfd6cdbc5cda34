"""The base of every section of the configuration. Each section is defined beside the code that reads it."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=366 * 86400)]
Name = Annotated[str, Meta(min_length=1)]
Subject = Annotated[str, Meta(pattern=r"\A[^\s.*>]+(\.[^\s.*>]+)*\Z")]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Check a rule across keys in `__post_init__`, raising a `ValueError` that names them."""
