import datetime

from natter.reports.reader import Reports

PRICED = {"llm": {"prices": {"input": 2, "output": 10}}}


def reports_of(rig):
    return Reports(rig.connection, rig.prefix)


async def usage_of(rig, *by):
    """Two days, so that midnight may pass."""
    today = datetime.datetime.now(datetime.UTC).date()
    return await reports_of(rig).usage(today - datetime.timedelta(days=1), today, by)
