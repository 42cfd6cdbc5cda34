"""The shop's hook: it says in words what a reservation is for, and keeps large orders for the shop to confirm."""

from natter.agent.hooks import Ask, RunInfo
from natter.agent.messages import ToolCall
from natter.demo.cellar import catalogue

CASE = 12

_WINES = {wine.id: wine for wine in catalogue()}


def before_tool(run: RunInfo, call: ToolCall) -> Ask | None:
    """The arguments have been checked against the tool's schema by now."""
    if call.name != "reserve":
        return None
    bottles, wine = call.arguments.get("bottles", 1), _WINES.get(call.arguments["wine_id"])
    # The words come from the catalogue and not from the model, so they are what the call will do.
    what = f"{wine.name} {wine.vintage}, €{wine.price * bottles:.2f} in all" if wine else "an unlisted wine"
    order = f"Reserve {bottles} {'bottle' if bottles == 1 else 'bottles'} of {what}."
    if bottles > CASE:
        return Ask(f"{order} The shop confirms orders of more than {CASE} bottles.", operator=True)
    return Ask(order)
