"""The figures of the `durable` measure as Markdown. Each is a list, with one value for each round."""

import statistics

# The key, its label, and which value is the best.
ROWS = [
    ("cpu_ms", "CPU a turn in all, ms", min),
    ("store_ms", "Of that in the store's processes", None),
    ("times", "Times natter's CPU", None),
    ("all_kb", "Stored a turn, KB on disk", min),
    ("lasting_kb", "Of that still kept after a day", min),
    ("raw_kb", "Before NATS compresses it", None),
    ("rate", "Turns a second, 100 senders", max),
    ("synced_rate", "The same with every commit synced to disk", max),
    ("keeps_up", "Highest load with p99 under 0.5 s, turns a second", max),
    ("restart_s", "Answered after a kill and a restart, s", min),
    ("spare_s", "The same with a second process running, s", min),
]


def report(figures):
    for own in figures.values():
        own["times"] = [ms / natters for ms, natters in zip(own["cpu_ms"], figures["natter"]["cpu_ms"], strict=True)]
    summary, losses = [["Version", *(own["version"] for own in figures.values())]], []
    for key, label, best in ROWS:
        medians = {name: statistics.median(own[key]) for name, own in figures.items() if own.get(key)}
        winner = best and best(medians, key=medians.get)
        cells = {name: spread(own.get(key)) for name, own in figures.items()}
        leaders = {name for name in medians if winner and medians[name] == medians[winner]}
        summary.append([label, *(f"**{cell}**" if name in leaders else cell for name, cell in cells.items())])
        if winner and winner != "natter":
            losses.append(f"- {label}: {number(medians['natter'])}, against {winner}'s {number(medians[winner])}")
    by_rate = [{one["rate"]: one for one in own["loads"]} for own in figures.values()]
    latencies = [[str(rate), *(latency(one.get(rate)) for one in by_rate)] for rate in sorted(set().union(*by_rate))]
    return "\n\n".join(
        [
            table(["", *figures], summary),
            table(["Offered turns a second: p50 / p99 in ms", *figures], latencies),
            "Where natter loses:\n\n" + "\n".join(losses) if losses else "natter leads in each row of the first table.",
        ]
    )


def number(value):
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.{1 if value >= 1 else 2}f}"


def spread(values):
    if not (values and any(values)):
        return ""
    median = number(statistics.median(values))
    return f"{median} ({number(min(values))} to {number(max(values))})" if min(values) < max(values) else median


def latency(step):
    return f"{number(step['p50_ms'])} / {number(step['p99_ms'])}" if step else ""


def table(head, rows):
    lines = [f"| {' | '.join(cells)} |".replace("  ", " ") for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])
