"""Measure ulps beside its peers, in turns, on loopback. Needs root for its private namespaces."""

import argparse
import os
import platform
import statistics
import sys
from collections import defaultdict

from benchmarks.rows import ROWS
from benchmarks.stage import open_stage


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:16}{row.title}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--rounds", type=positive, default=5, help="default: %(default)s")
    parser.add_argument(
        "--size",
        type=positive,
        default=512,
        help="the file's size in MiB, which scales every load (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"no row is named {unknown[0]}; choose from {', '.join(ROWS)}")
    if os.geteuid():
        parser.error("private namespaces need root; run it with sudo")
    return arguments


def measure(row, stage, rounds):
    """Each label's figures. Speed drifts, so the contenders take turns, and to go first."""
    figures = defaultdict(list)
    for number in range(min(rounds, row.most_rounds or rounds)):
        for load, contender in row.entries[:: -1 if number % 2 else 1]:
            for label, figure in load(stage, contender).items():
                figures[label].append(figure)
    return figures


def report(name, row, figures):
    def cell(label):
        values = figures[label]
        return f"{label} {statistics.median(values):,.0f} ({min(values):,.0f}-{max(values):,.0f})"

    ours, *others = figures
    if row.is_contest:
        median = statistics.median(figures[ours])
        ratios = [f"{median / statistics.median(figures[peer]):.2f}" for peer in others]
    else:
        ratios = []
    cells = [name, row.unit, cell(ours), ", ".join(map(cell, others)), ", ".join(ratios)]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    arguments = parse_arguments()
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    print(
        f"{len(os.sched_getaffinity(0))} cores, Linux {platform.release()}, "
        f"Python {platform.python_version()}, a {arguments.size} MiB file on tmpfs. "
        f"Medians of {arguments.rounds} (lowest-highest).\n\n"
        "| Row | Unit | ulps | Beside | Ratio |\n|---|---|--:|--:|--:|",
        flush=True,
    )
    with open_stage(arguments.size) as stage:
        for name in arguments.rows or ROWS:
            report(name, ROWS[name], measure(ROWS[name], stage, arguments.rounds))


try:
    main()
except FileNotFoundError as error:
    sys.exit(f"{error}; `sudo scripts/test` installs the peers")
