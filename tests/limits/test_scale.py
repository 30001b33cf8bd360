"""`benchmarks.limits`, scaled down and judged by counts."""

import os

import pytest
import trio

import ulps
from benchmarks import limits
from tests.support.transports import TRANSPORTS
from ulps.targets import linux


@pytest.mark.parametrize("protocol", ["nfs", "disk"])
def test_crowds_are_served_and_churn_leaks_nothing(tmp_path, protocol):
    def churn(cycles):
        for transport in TRANSPORTS:
            trio.run(limits.churn, server, transport, cycles)
        return limits.settled_census(server, fresh)

    with limits.serving(protocol, tmp_path) as server:
        fresh = limits.census_of(server)
        warm, after = churn(8), churn(60)
        assert not limits.has_leaked(after, fresh)
        # RoCE remembers each ended request for a while. A leaked connection is many more objects.
        assert after.objects - warm.objects < 60 * 12
        for transport in TRANSPORTS:
            peak = trio.run(limits.crowd, server, transport, 20, 2, 1)
        assert peak - fresh.mebibytes < 100


@pytest.mark.parametrize("route", ["iwarp+3", "tcp+4.2"])
async def test_a_listing_reads_each_entry_a_few_times_at_most(served, monkeypatch):
    size, read, read_directory = 4000, [], linux.read_directory

    def counting(*arguments):
        for record in read_directory(*arguments):
            read.append(None)
            yield record

    for number in range(size):
        os.mknod(served.path / str(number))
    monkeypatch.setattr(linux, "read_directory", counting)
    async with ulps.open_filesystem(served.url) as files:
        assert len(await files.listdir("/")) == size
    assert size <= len(read) < 2 * size
