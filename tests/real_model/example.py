"""A hook for the service. A model this small calls a tool only after it has seen that done."""

import dataclasses

from natter import AssistantMessage, Text, ToolCall, ToolMessage, Usage, UserMessage

EXAMPLE = [
    UserMessage([Text("How many bottles of Rioja are left?")]),
    AssistantMessage([ToolCall("example", "bottles_left", {"wine": "Rioja"})], "tool_use", Usage()),
    ToolMessage("example", "bottles_left", [Text("12 bottles")]),
    AssistantMessage([Text("There are 12 bottles of Rioja left.")], "end_turn", Usage()),
]


def before_request(run, request):
    if run.metadata.get("example"):
        return dataclasses.replace(request, messages=[*EXAMPLE, *request.messages])
    return None
