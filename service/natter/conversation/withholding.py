"""Takes what a provider will never accept out of the context, so that the next message works."""

import re
from collections.abc import Sequence

import msgspec

from natter.agent.errors import AgentError, ModelRejected
from natter.agent.messages import AssistantMessage, File, Image, Message, ToolMessage
from natter.conversation.job import GivenUp
from natter.session.branch import Branch
from natter.session.entries import WITHHELD, Custom, Withheld
from natter.session.session import Session

_ABOUT_IMAGES = re.compile(r"image|vision|multi-?modal|\bpdf|file content", re.IGNORECASE)


def withhold_cause(session: Session, error: AgentError) -> None:
    """The suspects are the latest messages, and more of them at a second refusal in a row. The journal keeps them."""
    rejected = isinstance(error, ModelRejected) and error.blames_content
    if not (rejected or error.code == "context_overflow" or isinstance(error, GivenUp)):
        return
    branch = session.state.branch
    # Images accepted earlier can become the cause, after a change of model.
    suspicious = rejected and (branch.refused_last or bool(_ABOUT_IMAGES.search(error.message)))
    images = suspicious and any(map(_has_image, branch.messages))
    # A summary is spared, unless it is all there is: then it has taken in the refused message.
    spared = branch.summary is not None and not (rejected and len(branch.messages) == 1)
    keep_results = images or isinstance(error, GivenUp)
    suspects = _suspects(
        branch, spared, len(branch.messages), whole_turn=rejected and branch.refused_last and not images
    )
    _withhold(
        session, [i for i in suspects if not (keep_results and isinstance(branch.messages[i], ToolMessage))], images
    )


def withhold_refused_turn(session: Session) -> None:
    """A model that has refused goes on refusing while it can see what it refused, and what it had written of it."""
    branch = session.state.branch
    last = len(branch.messages) - 1
    _withhold(session, [*_suspects(branch, branch.summary is not None, last, whole_turn=branch.refused_last), last])


def _suspects(branch: Branch, start: int, end: int, *, whole_turn: bool) -> range:
    """The messages since the model last wrote or, with `whole_turn`, since it last finished an answer."""
    for index in reversed(range(start, end)):
        message = branch.messages[index]
        if isinstance(message, AssistantMessage) and not (whole_turn and message.calls):
            return range(index + 1, end)
    return range(start, end)


def _withhold(session: Session, indexes: Sequence[int], images: bool = False) -> None:
    branch = session.state.branch
    answers = [branch.entry_ids[i] for i in indexes if isinstance(branch.messages[i], AssistantMessage)]
    others = [branch.entry_ids[i] for i in indexes if branch.entry_ids[i] not in answers]
    session.add(Custom, WITHHELD, msgspec.to_builtins(Withheld(others, images, answers)))


def _has_image(message: Message) -> bool:
    return any(isinstance(part, Image) or (isinstance(part, File) and part.pdf_pages) for part in message.content)
