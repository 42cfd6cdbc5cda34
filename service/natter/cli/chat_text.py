"""What the terminal chat says about calls, and about the events that need no answer."""

from natter.agent import events
from natter.agent.messages import ToolMessage, text_of
from natter.agent.state import LEFT_OPEN
from natter.cli.common import one_line, shortened, spaced_json


def note_for(event: events.AnyEvent) -> str | None:
    match event:
        case events.MessageEnd(message=ToolMessage(is_error=True) as result):
            return f"{result.tool_name} failed: {shortened(text_of(result.content))}"
        case events.MessageEnd(message=ToolMessage() as result) if result.details == LEFT_OPEN:
            return f"{result.tool_name} is still waiting"
        case events.ToolExecutionStart():
            return f"tool: {shortened(call_text(event))}"
        case events.ToolExecutionUpdate() if event.message:
            return f"{event.tool_name}: {shortened(event.message)}"
        case events.ToolCallWaiting():
            answer = "its result" if event.waits_for == "result" else f"/resolve {event.call_id} TEXT"
            note = f": {one_line(event.note)}" if event.note else ""
            return f"{event.tool_name} is waiting for {answer}{note}"
        case events.ToolApprovalRequested(operator=True):
            return f"{shortened(call_text(event))} is waiting for an operator"
        case events.Compacted():
            return f"older history was summarised: {event.tokens_before} to {event.tokens_after} tokens"
    return None


def call_text(event: events.ToolExecutionStart | events.ToolApprovalRequested) -> str:
    return f"{event.tool_name} {spaced_json(event.arguments)}"
