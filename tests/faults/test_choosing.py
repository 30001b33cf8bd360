"""The syntax, and which requests a fault strikes."""

import errno

import pytest
import trio

from ulps.targets.faults.schedule import Schedule
from ulps.targets.faults.syntax import Kind, Operation, parse_fault, parse_faults


def struck(*texts, requests=20):
    schedule = Schedule(parse_faults(texts))
    errors = [schedule.storage_error(Operation.WRITE) for _ in range(requests)]
    return [number for number, error in enumerate(errors, 1) if error is Kind.NO_SPACE]


def test_case_and_spaces_do_not_matter():
    fault = parse_fault(" Delay: On = read + Other, rate=10 %, time=10 ms - 1.5s, count=2 ")
    assert fault == parse_fault(fault.text)
    assert fault.on == {Operation.READ, Operation.OTHER}
    assert (fault.rate, fault.time, fault.limit) == (0.1, (0.01, 1.5), 2)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("", "KIND is delay, loss"),
        ("loss,rate=1", "KIND:KEY=VALUE"),
        ("loss:rate=0,5", "rate=0.5"),
        ("loss:on=read,write", "read+write"),
        ("loss:on=", "read, write, flush or other"),
        ("loss:rate=10", "from 0 to 1"),
        ("loss:rate=nan", "from 0 to 1"),
        ("loss:after=-1", "whole number"),
        ("loss:seed=1,seed=2", "twice"),
        ("loss:often=1", "use on, rate"),
        ("loss:time=1s", "only a delay"),
        ("delay", "needs a time"),
        ("delay:time=50", "50ms"),
        ("delay:time=2s-1s", "10ms-1s"),
        ("delay:time=1e999s", "at most 3600s"),
        ("no-space:on=read", "only on write or flush"),
        ("medium-error:on=other", "only on read, write or flush"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(text, remedy):
    with pytest.raises(OSError, match="cannot be used") as caught:
        parse_fault(text)
    assert caught.value.errno == errno.EINVAL
    assert remedy in caught.value.strerror


def test_after_and_count_frame_the_fault():
    assert struck("no-space:after=3,count=2") == [4, 5]
    assert struck("no-space:on=flush") == struck("no-space:rate=0") == []
    assert struck("no-space:count=0") == []


def test_a_seed_means_the_same_forever_whatever_other_faults_do():
    fault = "no-space:rate=0.3,seed=1"
    assert struck(fault) == struck(fault, "medium-error:rate=0.5") == [1, 4, 9, 10, 14, 17, 20]


def test_a_chosen_seed_is_shown_and_repeats_the_run():
    schedule = Schedule(parse_faults("no-space:rate=0.5"))
    first = [number for number in range(1, 101) if schedule.storage_error(Operation.WRITE)]
    assert struck(*schedule.texts, requests=100) == first


async def test_delays_add_up_and_follow_the_seed(autojump_clock):
    async def delays():
        schedule, found = Schedule(parse_faults(["delay:time=1s", "delay:time=1s-2s,seed=3"])), []
        for _ in range(10):
            start = trio.current_time()
            await schedule.carry_out(Operation.READ, trio.lowlevel.checkpoint)
            found.append(round(trio.current_time() - start, 6))
        return found

    first = await delays()
    assert first == await delays()
    assert len(set(first)) == 10
    assert 2 <= min(first) < max(first) <= 3
