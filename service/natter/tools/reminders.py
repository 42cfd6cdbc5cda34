"""Tools with which the model sets, lists and cancels the sender's own reminders in the current thread."""

from collections.abc import Sequence
from typing import Annotated, Any

from natter.agent.errors import AgentError, ToolError
from natter.agent.tool import OwnSchedules, ToolContext
from natter.tools.python import tool


@tool(label="Set a reminder", idempotent=True)
async def set_reminder(
    context: ToolContext,
    text: Annotated[str, "What to remind the user of"],
    at: Annotated[str | None, "For one reminder: a date and time, such as 2030-05-01T09:00:00"] = None,
    cron: Annotated[str | None, "For a recurring one: a cron expression with five fields"] = None,
    timezone: Annotated[str | None, "The user's IANA time zone, such as Europe/Rome"] = None,
) -> dict[str, Any]:
    """Has you write to the user at a later time. Give either `at` or `cron`."""
    content = f"[Not from the user: a reminder that you set is due. Tell the user now.] {text}"
    try:
        # The call's ID names it, so a call that is repeated after a crash sets no second one.
        return _schedules(context).add(context.call_id, content, at=at, cron=cron, timezone=timezone)
    except AgentError as error:
        raise ToolError(error.message) from None


@tool(label="List reminders", read_only=True)
async def list_reminders(context: ToolContext) -> Sequence[object]:
    """Lists the reminders that are set in this conversation."""
    return _schedules(context).describe()


@tool(label="Cancel a reminder", idempotent=True)
async def cancel_reminder(context: ToolContext, schedule_id: Annotated[str, "As list_reminders gives it"]) -> str:
    """Cancels a reminder."""
    try:
        _schedules(context).remove(schedule_id)
    except AgentError as error:
        raise ToolError(error.message) from None
    return "The reminder is cancelled."


def _schedules(context: ToolContext) -> OwnSchedules:
    if context._schedules is None:
        raise ToolError("Reminders work only within a conversation, and not for a helper.")
    return context._schedules
