"""make bench ARGS='[MEASURE...] [--rounds N] [--seconds N] [--chart FILE]'

Prints each figure's median over the rounds, with its range. A ratio is taken within a round.
"""

import argparse
import inspect
import os
import platform
import resource
import statistics
import subprocess
from pathlib import Path

import uvloop

import natter
from natter.testing.nats_binary import find_nats_server
from tests.bench import console, durable, gateway, measures, overload, tool_search, waiting
from tests.bench.chart import chart

MEASURES = measures.MEASURES | overload.MEASURES | waiting.MEASURES | gateway.MEASURES | tool_search.MEASURES
MEASURES |= console.MEASURES


def run(name, rounds):
    print(f"\n{name}: {inspect.getdoc(MEASURES[name])}", flush=True)
    results, medians = [uvloop.run(MEASURES[name]()) for _ in range(rounds)], {}
    for key, first in results[0].items():
        if isinstance(first, str):
            print(f"  {key:32} {first}")
            continue
        values = [result[key] for result in results]
        medians[key] = statistics.median(values)
        print(f"  {key:32} {medians[key]:9.2f}   ({min(values):.2f} to {max(values):.2f})", flush=True)
    return medians


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    names = [*MEASURES, "durable"]
    parser.add_argument("measures", nargs="*", help=", ".join(names))
    parser.add_argument("--rounds", type=int, help="5 by default, and 3 for `durable`")
    parser.add_argument("--seconds", type=float, default=4, help="for how long `durable` offers each load")
    parser.add_argument("--chart", type=Path, help="where to draw `turn` or `durable`, as SVG")
    options = parser.parse_args()
    if unknown := set(options.measures) - set(names):
        parser.error(f"no such measure: {', '.join(unknown)}")
    if options.chart and len({"turn", "durable"} & set(options.measures)) != 1:
        parser.error("--chart needs one of the measures `turn` and `durable`")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (16384 if hard < 0 else min(hard, 16384), hard))
    server = subprocess.check_output([find_nats_server(), "-v"], text=True).strip()
    print(f"natter {natter.__version__}, Python {platform.python_version()}, {server}, {os.cpu_count()} cores")
    for name in options.measures or names:
        if name == "durable":
            durable.run(options.rounds or 3, options.seconds, options.chart)
            continue
        medians = run(name, options.rounds or 5)
        if name == "turn" and options.chart:
            options.chart.write_text(chart(medians))


main()
