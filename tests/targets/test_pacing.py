"""Which slow calls send their kind to threads."""

from types import SimpleNamespace

import pytest

from ulps.targets import pacing

START, END = 100.0, 101.0


def usage(sleeps=0, cpu=0.0):
    return SimpleNamespace(ru_nvcsw=sleeps, ru_utime=0.0, ru_stime=cpu)


@pytest.mark.parametrize(
    ("after", "goes_to_threads"),
    [(usage(sleeps=1), True), (usage(cpu=0.9), True), (usage(cpu=0.0001), False)],
    ids=["waited-for-storage", "computed", "waited-for-a-core"],
)
def test_only_a_calls_own_slowness_counts(monkeypatch, after, goes_to_threads):
    monkeypatch.setattr(pacing, "thread_usage", lambda: after)
    pace = pacing.Pace(slow=0.002)
    pace.overran(START, END, usage())
    assert (pace.threads_until > END) == goes_to_threads


def test_first_slow_call_has_the_next_watched():
    pace = pacing.Pace(slow=0.002)
    pace.overran(START, START + 0.01, None)
    assert pace.threads_until < START < END < pace.suspect_until


def test_first_call_counts_if_no_wait_for_a_core_is_that_long():
    pace = pacing.Pace(slow=0.002)
    pace.overran(START, END, None)
    assert pace.threads_until > END
