"""Takes what a provider will never accept out of the context, so that the next message works."""

import re

import msgspec

from natter.agent.errors import AgentError, ContextOverflow, ModelRejected
from natter.agent.messages import AssistantMessage, Image, Message, ToolMessage
from natter.conversation.job import GivenUp
from natter.session.entries import WITHHELD, Custom, Withheld
from natter.session.session import Session

_ABOUT_IMAGES = re.compile(r"image|vision|multi-?modal", re.IGNORECASE)


def withhold_cause(session: Session, error: AgentError) -> None:
    """The suspects are the messages since the model last answered. The journal keeps them."""
    rejected = isinstance(error, ModelRejected) and error.blames_content
    if not (rejected or isinstance(error, ContextOverflow | GivenUp)):
        return
    branch = session.state.branch
    # Images accepted earlier can become the cause, after a change of model.
    suspicious = rejected and (branch.refused_last or bool(_ABOUT_IMAGES.search(error.message)))
    images = suspicious and any(map(_has_image, branch.messages))
    # A summary is spared, unless it is all there is: then it has taken in the refused message.
    spared = branch.summary is not None and not (rejected and len(branch.messages) == 1)
    entry_ids = []
    for index in reversed(range(spared, len(branch.messages))):
        message = branch.messages[index]
        if isinstance(message, AssistantMessage):
            break
        if not (isinstance(message, ToolMessage) and (images or isinstance(error, GivenUp))):
            entry_ids.append(branch.entry_ids[index])
    session.add(Custom, WITHHELD, msgspec.to_builtins(Withheld(entry_ids[::-1], images)))


def _has_image(message: Message) -> bool:
    return any(isinstance(part, Image) for part in message.content)
