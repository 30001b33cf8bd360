"""Runs an input, and fails on an exception, a logged traceback, a hang or a large allocation."""

import importlib
import inspect
import logging
import re
import signal
from contextlib import contextmanager

from tests.fuzz import inputs
from tests.fuzz.sandbox import run_sandboxed

CPU_SECONDS = 10
MAX_GROWTH = 512 << 20


class Hang(BaseException):
    """Not an `Exception`, which a server would catch."""


def scenarios_of(harness):
    return importlib.import_module(f"tests.fuzz.{harness}").SCENARIOS


def seeds_of(harness):
    return [
        inputs.encode(number, options, messages)
        for number, scenario in enumerate(scenarios_of(harness))
        for options, messages in scenario.seeds()
    ]


def judge(scenarios, data):
    number, options, messages = inputs.decode(data)
    play = scenarios[number % len(scenarios)].play
    with _no_tracebacks(), _bounded_memory(), _bounded_time():
        if inspect.iscoroutinefunction(play):
            run_sandboxed(play, options, messages)
        else:
            play(options, messages)


class _Listener(logging.Handler):
    def __init__(self):
        super().__init__()
        self.faults = []

    def emit(self, record):
        text = record.getMessage()
        if record.exc_info:
            self.faults.append(record.exc_info[1])
        elif "internal error" in text:
            self.faults.append(AssertionError(text))


@contextmanager
def _no_tracebacks():
    root, listener = logging.getLogger(), _Listener()
    level, handlers, root.handlers = root.level, root.handlers, [listener]
    root.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)
    if listener.faults:
        raise listener.faults[0]


def _peak_address_space():
    """Unlike resident memory, this counts a buffer that was never touched."""
    with open("/proc/self/status", "rb") as status:
        return int(re.search(rb"VmPeak:\s*(\d+)", status.read())[1]) << 10


@contextmanager
def _bounded_memory():
    before = _peak_address_space()
    yield
    growth = _peak_address_space() - before
    assert growth < MAX_GROWTH, f"one input took {growth >> 20} MiB"


@contextmanager
def _bounded_time():
    """Counts CPU time, so that a busy machine makes no false alarm."""

    def interrupt(number, frame):
        raise Hang(f"one input took {CPU_SECONDS} s of CPU time")

    previous = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
