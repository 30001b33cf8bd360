"""Fuzzes one harness with atheris: python -m tests.fuzz HARNESS DIRECTORY [CPU_SECONDS]

DIRECTORY keeps the corpus between runs, and gets one input and traceback for each kind of fault.
"""

import hashlib
import os
import random
import sys
import time
import traceback
from pathlib import Path

import atheris

from tests.fuzz.mutating import mutate

MAX_LENGTH = 16384
REPORT_INTERVAL = 10


def kind_of(error):
    """Faults of one type that were raised in one place count as one."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    places = [(frame.filename, frame.name) for frame in traceback.extract_tb(error.__traceback__)]
    return f"{type(error).__name__}-{hashlib.sha1(repr(places[-2:]).encode()).hexdigest()[:8]}"


def mutate_either_way(data, max_size, seed):
    generator = random.Random(seed)
    if generator.random() < 0.4:
        return atheris.Mutate(data, max_size)
    return mutate(data, generator)[:max_size]


def main(harness, directory, seconds="600"):
    from tests.fuzz.judging import judge, scenarios_of, seeds_of

    scenarios, seeds = scenarios_of(harness), seeds_of(harness)
    directory = Path(directory)
    (corpus := directory / "corpus").mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    start, executions, reported, faults = time.process_time(), 0, 0, {}

    def test_one(data):
        nonlocal executions, reported
        executions += 1
        try:
            judge(scenarios, data)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                raise
            if len(data) < faults.get(kind := kind_of(error), MAX_LENGTH + 1):
                faults[kind] = len(data)
                (directory / f"{kind}.input").write_bytes(data)
                (directory / f"{kind}.txt").write_text(traceback.format_exc(), errors="replace")
        spent = time.process_time() - start
        if spent >= min(reported + REPORT_INTERVAL, float(seconds)):
            reported = spent
            print(f"{spent:.0f} CPU s, {executions} executions, faults: {[*faults]}", flush=True)
            if spent >= float(seconds):
                os._exit(bool(faults))

    # libFuzzer's own limits on time count the wall clock, so this one is only for a blocked call.
    flags = [f"-max_len={MAX_LENGTH}", "-timeout=1800", f"-artifact_prefix={directory}/"]
    flags.append("-handle_xfsz=0")  # the NFS server's files have a limit, which gives it EFBIG
    atheris.Setup([sys.argv[0], str(corpus), *flags], test_one, custom_mutator=mutate_either_way)
    atheris.Fuzz()


# The product loads some modules only when it first needs them.
with atheris.instrument_imports(include=["rdma", "ulps"]):
    main(*sys.argv[1:])
