"""The agent's tools. The model sees each one's name, docstring and typed arguments."""

import natter

# By sender. They are lost when the service stops, so a real tool would use a database.
NOTES: dict[str, list[str]] = {}


@natter.tool(read_only=True)
def list_notes(context: natter.ToolContext) -> list[str]:
    """Lists the person's notes, oldest first."""
    return NOTES.get(context.sender_id, [])


@natter.tool
def add_note(text: str, context: natter.ToolContext) -> str:
    """Adds a note for the person."""
    NOTES.setdefault(context.sender_id, []).append(text)
    return "The note is saved."
