"""Running libiscsi's conformance suite, `iscsi-test-cu`, which overwrites the LUN.

CUnit counts a skipped test as passed, so we read the log to tell them apart.
"""

import re
import subprocess
from typing import NamedTuple

from tests.support.commands import run
from tests.support.requirements import require_programs

SECONDS_PER_SUITE = 100


class Result(NamedTuple):
    verdict: str
    """`passed`, `skipped` or `failed`. A test that never ended has failed."""
    log: str


def list_tests():
    """The names of the tests, by suite."""
    require_programs("iscsi-test-cu", "stdbuf")
    suites = {}
    listing = run("iscsi-test-cu", "--list", check=False).stdout
    for suite, test in re.findall(r"^ALL\.(\w+)\.(\w+)$", listing, re.MULTILINE):
        suites.setdefault(suite, []).append(test)
    return suites


def run_suite(suite, *urls):
    """Each test's `Result`, by its name `Suite.Test`. More than one URL means multipath.

    A suite gets a process of its own: in 1.19, a skipped test of CompareAndWrite leaves a hook
    behind that corrupts the commands of later suites.
    """
    results = {f"{suite}.{test}": Result("failed", "never ran") for test in list_tests()[suite]}
    options = "--dataloss", "--verbose", "--Verbose-scsi", f"--test=ALL.{suite}"
    output = subprocess.run(
        ["stdbuf", "-oL", "iscsi-test-cu", *options, *urls],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=SECONDS_PER_SUITE,
        check=False,
    ).stdout.decode(errors="replace")
    _, *sections = re.split(r"^  Test: (\S+) \.\.\.", output, flags=re.MULTILINE)
    for test, log in zip(sections[::2], sections[1::2], strict=True):
        results[f"{suite}.{test}"] = Result(_verdict(log), log[-2000:])
    return results


def _verdict(log):
    ending = re.search(r"^(passed|FAILED)", log, re.MULTILINE)
    if not ending or ending[1] == "FAILED":
        return "failed"
    return "skipped" if "[SKIPPED]" in log[: ending.start()] else "passed"
