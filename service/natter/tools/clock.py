"""`getTime`, a tool to use and to copy from."""

from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from natter.agent.errors import ToolError
from natter.tools.python import tool


@tool(label="Time", read_only=True)
async def getTime(timezone: Annotated[str, "An IANA time zone, such as Europe/Rome"] = "UTC") -> dict[str, str]:
    """Gives the current date and time in a time zone."""
    try:
        now = datetime.now(ZoneInfo(timezone))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ToolError(f"timezone: {timezone[:100]!r} is not an IANA time zone, such as Europe/Rome") from None
    return {"time": now.isoformat(timespec="seconds"), "weekday": f"{now:%A}", "timezone": timezone}
