"""make bench ARGS='[MEASURE...] [--rounds N] [--chart FILE]'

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
from tests.bench import console, gateway, measures, overload, tool_search, waiting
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
    parser.add_argument("measures", nargs="*", help=", ".join(MEASURES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="where to draw the `turn` measure, as SVG")
    options = parser.parse_args()
    if unknown := set(options.measures) - set(MEASURES):
        parser.error(f"no such measure: {', '.join(unknown)}")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (16384 if hard < 0 else min(hard, 16384), hard))
    server = subprocess.check_output([find_nats_server(), "-v"], text=True).strip()
    print(f"natter {natter.__version__}, Python {platform.python_version()}, {server}, {os.cpu_count()} cores")
    for name in options.measures or MEASURES:
        medians = run(name, options.rounds)
        if name == "turn" and options.chart:
            options.chart.write_text(chart(medians))


main()
