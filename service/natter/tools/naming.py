"""Gives each tool a name that is its alone and that providers accept."""

import collections
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from natter.agent.tool import Tool

_MAX_LENGTH = 64
_REFUSED = re.compile(r"[^A-Za-z0-9_-]")


class Candidate(NamedTuple):
    """`origin` is the name of the tool's source, or empty for a tool of this process."""

    origin: str
    tool: Tool

    def own(self) -> str:
        return self.tool.name

    def cleaned(self) -> str:
        return _REFUSED.sub("_", self.tool.name)

    def qualified(self) -> str:
        return _REFUSED.sub("_", f"{self.origin}_{self.tool.name}") if self.origin else self.cleaned()


def assign_names(candidates: Sequence[Candidate], reserved: Iterable[str]) -> list[str]:
    """A name for each candidate.

    When two sources want one name, neither gets it. A call under a qualified name therefore never reaches
    the wrong server, not even on a replica that has not yet heard from one of the two.
    """
    names: dict[int, str] = {}
    taken = set(reserved)

    def grant(wish: Callable[[Candidate], str]) -> None:
        wishes = {index: wish(candidate) for index, candidate in enumerate(candidates) if index not in names}
        rivals = collections.Counter(wishes.values())
        for index, name in wishes.items():
            if rivals[name] == 1 and name not in taken and 0 < len(name) <= _MAX_LENGTH and not _REFUSED.search(name):
                names[index] = name
                taken.add(name)

    grant(lambda candidate: "" if candidate.origin else candidate.own())
    for wish in (Candidate.own, Candidate.cleaned, Candidate.qualified):
        grant(wish)
    for index, candidate in enumerate(candidates):
        if index not in names:
            names[index] = _with_digest(candidate, taken)
            taken.add(names[index])
    return [names[index] for index in range(len(candidates))]


def _with_digest(candidate: Candidate, taken: set[str]) -> str:
    digest = hashlib.sha256(ascii((candidate.origin, candidate.own())).encode())
    while (name := f"{candidate.qualified()[: _MAX_LENGTH - 9]}_{digest.hexdigest()[:8]}") in taken:
        digest.update(b"again")
    return name
