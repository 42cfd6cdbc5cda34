"""Keeps the YAML parser and the rest out of a process that has no skills or templates."""

from typing import TYPE_CHECKING

from natter.resources.settings import ResourceSettings
from natter.tools.catalogue import Catalogue

if TYPE_CHECKING:
    from natter.resources.shelf import Shelf


def load_shelf(settings: ResourceSettings, catalogue: Catalogue, max_result_chars: int) -> "Shelf | None":
    if not (settings.skills or settings.templates):
        return None
    from natter.resources.shelf import Shelf

    return Shelf(settings, catalogue, max_result_chars)
