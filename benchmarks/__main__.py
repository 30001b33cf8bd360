"""Measure ulps beside its peers, in turns. Needs root for its private namespaces."""

import argparse
import os
import signal
import sys
import time
from fnmatch import fnmatchcase

from benchmarks import report
from benchmarks.rows import GROUPS
from benchmarks.stage import FULL_SIZE, inside, open_stage
from tests.support import CHECKOUT

PAGE = CHECKOUT / "docs/performance.md"


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def choose(group, wishes):
    return {
        name: row
        for name, row in GROUPS[group].items()
        if any(wish == group or fnmatchcase(name, wish) for wish in wishes)
    }


def parse_arguments():
    listing = []
    for group, rows in GROUPS.items():
        listing += ["", f"group {group}:", *(f"  {name:20}{rows[name].title}" for name in rows)]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", default=["*"], help="a row, a group or a glob like 'nfs*'"
    )
    parser.add_argument("--rounds", type=positive, default=5, help="default: %(default)s")
    parser.add_argument(
        "--size",
        type=positive,
        default=FULL_SIZE,
        help="the file's size in MiB, which scales the loads (default: %(default)s)",
    )
    parser.add_argument(
        "--write-docs", action="store_true", help="update docs/performance.md and its chart"
    )
    arguments = parser.parse_args()
    for wish in arguments.rows:
        if not any(choose(group, [wish]) for group in GROUPS):
            parser.error(f"no row or group matches {wish}; --help lists them")
    if os.geteuid():
        parser.error("private namespaces need root; run it with sudo")
    if arguments.write_docs:
        try:
            for group in GROUPS:
                report.split_at_region(PAGE.read_text("utf-8"), group)
        except ValueError as error:
            parser.error(f"{PAGE}: {error}")
    return arguments


def measure(rows, stage, rounds):
    """Each trial's samples. Speed drifts, so the contenders take turns, and to go first."""
    samples = {trial: [] for row in rows.values() for trial in row.trials}
    for number in range(rounds):
        start = time.monotonic()
        for trial in list(samples)[:: -1 if number % 2 else 1]:
            if trial.once and number < rounds - 1:
                continue
            site = stage.site(trial.setting)
            try:
                with inside(site.client_network):
                    samples[trial].append(trial.load(site, *trial.arguments))
            except Exception as error:
                name = next(name for name, row in rows.items() if trial in row.trials)
                error.add_note(f"while measuring {trial.label} for {name}")
                raise
        print(f"round {number + 1} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return samples


def main():
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    os.chdir(CHECKOUT)
    caption = report.caption(arguments.size, arguments.rounds)
    print(caption, flush=True)
    with open_stage(arguments.size) as stage:
        for group in GROUPS:
            if not (rows := choose(group, arguments.rows)):
                continue
            samples = measure(rows, stage, arguments.rounds)
            lines = {name: report.row_line(group, name, samples) for name in rows}
            print("", *report.heading(group), *lines.values(), sep="\n", flush=True)
            if arguments.write_docs:
                report.write_docs(PAGE, group, caption, lines)


try:
    main()
except FileNotFoundError as error:
    sys.exit(f"{error}; `sudo scripts/test` installs the peers")
except KeyboardInterrupt:
    sys.exit("interrupted")
