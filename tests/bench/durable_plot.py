"""Draws the figures of the `durable` measure, in an environment with matplotlib: python durable_plot.py JSON IMAGE"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot, ticker

FIGURES = json.loads(Path(sys.argv[1]).read_text())
COLOURS = dict(zip(FIGURES, ("#8c1d40", "#0072b2", "#e69f00", "#009e73"), strict=True))
BARS = {
    "cpu_ms": "CPU a turn, store included (ms)",
    "all_kb": "Stored a turn (KB on disk)",
    "restart_s": "Answered after a kill and a restart (s)",
    "spare_s": "Answered after a kill, with a second process (s)",
}


def draw_bars(axes, key, title):
    values = [statistics.median(own.get(key) or [0]) for own in FIGURES.values()]
    bars = axes.barh(list(FIGURES), values, color=list(COLOURS.values()))
    axes.bar_label(
        bars, [f"{value:.{1 if value >= 1 else 2}f}" if value else "not possible" for value in values], padding=3
    )
    axes.set(title=title, xticks=[], xlim=(0, max(values) * 1.15))
    axes.invert_yaxis()
    axes.spines["bottom"].set_visible(False)


def draw_latency(axes, percentile):
    for (name, own), marker in zip(FIGURES.items(), "os^D", strict=True):
        points = [(one["rate"], one[f"{percentile}_ms"]) for one in own["loads"]]
        axes.loglog(*zip(*points, strict=True), marker=marker, markersize=4, color=COLOURS[name], label=name)
    axes.set(title=f"Message to reply, {percentile} (ms)", xlabel="Offered turns a second")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(color="#e5e7eb")


pyplot.rcParams.update(
    {"font.size": 9, "axes.titlesize": 10, "axes.spines.top": False, "axes.spines.right": False}
    | {"svg.fonttype": "none", "svg.hashsalt": "natter"}
)
layout = [["cpu_ms", "all_kb"], ["p50", "p99"], ["restart_s", "spare_s"]]
figure, panels = pyplot.subplot_mosaic(layout, figsize=(9, 7), height_ratios=[1, 2.4, 1], layout="constrained")
figure.suptitle("natter beside durable peers (less is better)", fontweight="bold")
for key, title in BARS.items():
    draw_bars(panels[key], key, title)
panels["p99"].sharey(panels["p50"])
for percentile in ("p50", "p99"):
    draw_latency(panels[percentile], percentile)
panels["p50"].legend(loc="upper left", frameon=False)
figure.savefig(sys.argv[2], metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
