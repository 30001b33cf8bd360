"""The `perf` command."""

import errno
import itertools
import json
import subprocess
from contextlib import asynccontextmanager, contextmanager

import pytest
import trio

import rdma
from rdma.nurseries import open_background_nursery
from rdma.perf import protocol
from rdma.perf.client import STALL_TIMEOUT, Latencies, measure
from rdma.perf.protocol import GRANT, MAGIC, SEND, TRIAL, VERSION, WRITE, Grant, Trial
from rdma.perf.server import MAX_CLIENTS, serve_trials
from tests.commands.running import complaint
from tests.rdma.pinging import ping_server
from tests.support.commands import ULPS, background, end, run_ulps

OPERATIONS = ["send", "write", "read"]
SMALL = Trial(MAGIC, VERSION, SEND, depth=1, size=8)


@pytest.fixture(params=["iwarp", "roce"])
def device_name(request):
    return request.param


@contextmanager
def perf_server(address, device_name):
    command = [ULPS, "perf", "--listen", address, "--device", device_name]
    with background(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        printed = server.stdout.readline().strip()
        assert server.stdout.readline() == "ready\n"
        yield printed
        assert (end(server), server.stderr.read()) == (0, "")


@asynccontextmanager
async def serving(device_name, serve=serve_trials):
    async with rdma.open_device(device_name) as device, open_background_nursery() as nursery:
        listener = await rdma.listen(device, "127.0.0.1", 0)
        nursery.start_soon(serve, listener)
        yield device, listener.address


async def ask(device, address, private_data):
    completions = device.create_completion_queue()
    queue_pair = device.create_protection_domain().create_queue_pair(completions)
    reply = await rdma.connect(queue_pair, *address, private_data=private_data)
    return queue_pair, completions, GRANT.parse(reply)


def test_each_combination_is_measured(device_name):
    shapes = ["-s", 1, "-s", 70_001, "--depth", 1, "--depth", 256]
    with perf_server("127.0.0.1:0", device_name) as address:
        done = run_ulps("perf", address, "--device", device_name, *shapes, "-c", 260, "--json")
    results = json.loads(done.stdout)
    assert [(each["operation"], each["size"], each["depth"]) for each in results] == list(
        itertools.product(OPERATIONS, [1, 70_001], [1, 256])
    )
    for each in results:
        assert (each["device"], each["count"]) == (device_name, 260)
        assert each["bytes_per_second"] * each["seconds"] == pytest.approx(260 * each["size"])
        latencies = list(each["latency_microseconds"].values())
        assert latencies == sorted(latencies)
        assert 0 < latencies[0] <= latencies[-1] <= each["seconds"] * 1e6


def test_timed_run_prints_a_table(device_name):
    options = ["--device", device_name, "--operation", "read", "--seconds", 0.05]
    with perf_server("[::1]:0", device_name) as address:
        heading, *rows = run_ulps("perf", address, *options).stdout.splitlines()
    assert heading.split()[:7] == ["operation", "bytes", "depth", "ops/s", "MB/s", "min", "us"]
    assert [row.split()[:3] for row in rows] == [
        ["read", size, depth] for size in ("64", "1048576") for depth in "18"
    ]


def test_percentiles():
    latencies = Latencies()
    for microseconds in range(1000, 0, -1):
        latencies.add(microseconds * 1000)
    found = [latencies.percentile(percent) for percent in (0, 50, 99, 100)]
    assert found == pytest.approx([1000, 500_000, 990_000, 1_000_000], rel=0.002)


@pytest.mark.parametrize(
    ("private_data", "words"),
    [
        (b"", "serves only `ulps perf`"),
        (TRIAL.build(SMALL._replace(version=2)), "same version"),
        (TRIAL.build(SMALL._replace(operation=3)), "same version"),
        (TRIAL.build(SMALL._replace(size=0)), "out of range"),
        (TRIAL.build(SMALL._replace(depth=257)), "out of range"),
        (TRIAL.build(SMALL._replace(size=16 << 20, depth=9)), "out of range"),
    ],
)
async def test_bad_request_is_refused_and_the_next_is_served(device_name, private_data, words):
    async with serving(device_name) as (device, address):
        with pytest.raises(rdma.RejectedError, match=words):
            await ask(device, address, private_data)
        assert (await measure(device, *address, "send", size=8, depth=4, count=2)).count == 2


async def test_clients_are_limited(device_name):
    async with serving(device_name) as (device, address):
        for _ in range(MAX_CLIENTS):
            await ask(device, address, TRIAL.build(SMALL))
        with pytest.raises(rdma.RejectedError, match="busy"):
            await ask(device, address, TRIAL.build(SMALL))


@pytest.mark.parametrize("operation", [SEND, WRITE])
async def test_server_notices_stale_data(device_name, operation):
    first = protocol.Pattern(SMALL.size).message(0)
    async with serving(device_name) as (device, address):
        trial = TRIAL.build(SMALL._replace(operation=operation))
        queue_pair, completions, grant = await ask(device, address, trial)
        for expected in (protocol.INTACT, protocol.DAMAGED):
            queue_pair.post_receive(verdict := bytearray(b"?"))
            if operation == WRITE:
                queue_pair.post_write(first, grant.key, grant.address, signaled=False)
            queue_pair.post_send(first if operation == SEND else b"", signaled=False)
            await completions.next()
            assert verdict == expected


def faulty_server(react):
    """It exposes zeros, and calls `react` with its queue pair when a Send arrives."""

    async def serve(listener):
        request = await listener.next_request()
        domain = request.device.create_protection_domain()
        completions = request.device.create_completion_queue()
        queue_pair = domain.create_queue_pair(completions)
        region = domain.register(bytearray(99), rdma.Access.REMOTE_READ | rdma.Access.REMOTE_WRITE)
        queue_pair.post_receive(bytearray(99))
        await request.accept(queue_pair, GRANT.build(Grant(MAGIC, region.address, region.key)))
        await completions.next()
        react(queue_pair)

    return serve


@pytest.mark.parametrize("operation", OPERATIONS)
async def test_client_reports_damaged_data(device_name, operation):
    serve = faulty_server(lambda queue_pair: queue_pair.post_send(protocol.DAMAGED))
    async with serving(device_name, serve) as (device, address):
        with pytest.raises(OSError, match="disagree on the data of message 0") as caught:
            await measure(device, *address, operation, size=8, depth=1, count=5)
    assert caught.value.errno == errno.EIO


async def test_client_reports_a_server_that_leaves(device_name):
    serve = faulty_server(lambda queue_pair: queue_pair.close())
    async with serving(device_name, serve) as (device, address):
        with pytest.raises(OSError, match=str(address)) as caught:
            await measure(device, *address, "send", size=8, depth=1, count=5)
    assert caught.value.errno == errno.ECONNRESET


async def test_client_reports_a_server_that_stalls(mock_clock):
    def stall(_):
        mock_clock.autojump_threshold = 0

    async with serving("iwarp", faulty_server(stall)) as (device, address):
        with pytest.raises(OSError, match="gave no answer"):
            await measure(device, *address, "send", size=8, depth=1, count=5)
        assert trio.current_time() == STALL_TIMEOUT


def test_another_kind_of_server_is_one_line():
    with ping_server("127.0.0.1:0") as (_, address):
        assert "run `ulps perf --listen`" in complaint(run_ulps("perf", address, check=False))


@pytest.mark.parametrize(
    ("arguments", "words", "status"),
    [
        ([], "either a HOST", 2),
        (["127.0.0.1:0", "--seconds", 1, "--count", 1], "either --seconds or --count", 2),
        (["127.0.0.1:0", "--depth", 129], "128 MiB in flight", 1),
    ],
)
def test_bad_arguments_are_one_line(arguments, words, status):
    assert words in complaint(run_ulps("perf", *arguments, check=False), status)
