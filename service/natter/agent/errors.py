"""Every exception that natter raises on purpose."""

from typing import Literal

from natter.agent.messages import NOT_APPROVED

Format1Code = Literal[
    "invalid_message",
    "too_large",
    "busy",
    "rate_limited",
    "not_found",
    "max_turns",
    "budget_exceeded",
    "timeout",
    "context_overflow",
    "llm_unavailable",
    "llm_rejected",
    "internal",
]
"""The codes that every version can read in a stored reply."""
ErrorCode = Literal[Format1Code, "blocked", "invalid_output"]


class NatterError(Exception):
    """The root of the tree. A message names its cause and holds no secret."""


class ConfigError(NatterError):
    """A setting is wrong, or the world does not match it. The process stops with status 2."""


def missing_extra(cause: str, extra: str) -> ConfigError:
    return ConfigError(f"{cause}; install natter with its extra `{extra}`, in a clone as: pip install '.[{extra}]'")


class ToolError(NatterError):
    """Raised by a tool or its argument checks. The model reads the message as an error result."""


class NotApproved(ToolError):
    def __init__(self, why: str) -> None:
        super().__init__(f"{NOT_APPROVED}: {why}")


class TimedOut(NatterError):
    """A tool or a hook ran past its time limit."""


class Suspended(NatterError):
    """The run stops between two steps, to go on in another process."""


class Parked(NatterError):
    """The run stops at calls that wait, and goes on when one of them is settled."""

    def __init__(self, call_ids: list[str]) -> None:
        super().__init__()
        self.call_ids = call_ids


class AgentError(NatterError):
    """A failure that reaches the sender as an error reply."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code: ErrorCode = code
        self.message = message


class Blocked(AgentError):
    """A guard said no. With `is_failure`, a hook that must not be passed over gave no usable answer."""

    def __init__(self, message: str, *, is_failure: bool = False) -> None:
        super().__init__("blocked", message)
        self.is_failure = is_failure


class ModelUnavailable(AgentError):
    """The model gave no answer, and might later."""

    def __init__(self, message: str) -> None:
        super().__init__("llm_unavailable", message)


class ModelRejected(AgentError):
    """The provider refused the request. With `blames_content`, the same messages would be refused again."""

    def __init__(self, message: str, *, blames_content: bool = False) -> None:
        super().__init__("llm_rejected", message)
        self.blames_content = blames_content


class ModelRefused(ModelRejected):
    """The model declined to answer, or a filter took its whole answer."""

    def __init__(self, message: str) -> None:
        super().__init__(message, blames_content=True)


class ContextOverflow(AgentError):
    """The request does not fit the model's window."""

    window: int | None = None
    """The window to make room in, if it is not that of the session's own model."""

    def __init__(self, message: str) -> None:
        super().__init__("context_overflow", message)


class FallbackOverflow(ContextOverflow):
    """The request is too long only for a fallback. If no room can be made, the sender's message is not to blame."""

    def __init__(self, message: str, window: int) -> None:
        super().__init__(message)
        self.code, self.window = "llm_unavailable", window


class StorageError(NatterError):
    """A session could not be read or written. What is in memory can no longer be trusted."""


class Fenced(StorageError):
    """Someone else has written to this session since it was read."""


class UnreadableSession(StorageError):
    """The session is damaged or was written by a newer version. Trying again will not help."""


class BusError(NatterError):
    """A NATS request failed."""


class NotSent(BusError):
    """The request certainly reached nobody."""


class NoPermission(NotSent):
    """NATS refuses this user the subject."""


class NoResponders(NotSent):
    """Nothing listens on the subject."""


class PayloadTooLarge(NotSent):
    """The message, with its headers, is over the server's `max_payload`."""


class NoAnswer(BusError):
    """The request may or may not have been acted on."""


class JetStreamError(BusError):
    """JetStream answered with an error; `number` is its `err_code`."""

    def __init__(self, number: int, description: str) -> None:
        super().__init__(f"JetStream: {description} ({number})")
        self.number = number
        self.description = description
