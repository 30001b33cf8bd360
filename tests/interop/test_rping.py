"""rdma-core's rping in the guest, against either end of ours."""

import itertools
from contextlib import contextmanager

import pytest
import trio

import rdma
from rdma.ping import answer_pings, send_pings
from tests.interop.links import RDMA_LINKS, RXE, RXE_JUMBO, SIW, over
from tests.rdma.pinging import ping_server
from tests.support.commands import PATIENCE, run_ulps

COUNT = 5
LARGEST = 65535  # rping's limit, which takes many frames
FAMILIES = pytest.mark.parametrize("family", ["", "6"], ids=["ipv4", "ipv6"])
SIZES = pytest.mark.parametrize("size", [64, LARGEST])
LOOPS = pytest.mark.parametrize("pure_python", ["0", "1"], ids=["c", "python"])

ports = itertools.count(7200)


@contextmanager
def rping_server(linux, host, size):
    """Yield its port. Leaving the block checks that it saw every ping, and ended well."""
    port = next(ports)
    log = f"/scratch/rping-{port}"
    linux.run(f"""
        (set +e; timeout 100 rping -s -v -a {host} -p {port} -S {size}; echo "exit $?") &>{log} &
        until rdma resource show cm_id | grep 'LISTEN.*:{port}'; do sleep 0.1; done
    """)
    yield port
    output = linux.run(f"until grep -q '^exit' {log}; do sleep 0.1; done; cut -c -60 {log}")
    assert output.count("server ping data: rdma-ping-") == COUNT
    assert output.endswith("exit 0\n")


def rping_client(linux, host, port, size):
    output = linux.run(f"rping -c -v -V -a {host} -p {port} -S {size} -C {COUNT} | cut -c -60")
    assert output.count("ping data: rdma-ping-") == COUNT


@over(*RDMA_LINKS)
@FAMILIES
@SIZES
def test_we_ping_linux(linux, link, traffic, family, size):
    host = getattr(link, f"guest{family}")
    with rping_server(linux, host, size) as port:
        options = ["--count", COUNT, "--size", size, "--device", link.device]
        output = run_ulps("ping", rdma.Address(host, port), *options).stdout
    assert output.count("verified") == COUNT
    if size == LARGEST:
        traffic.check_full_packets()


@over(*RDMA_LINKS)
@FAMILIES
@SIZES
def test_linux_pings_us(linux, link, traffic, family, size):
    host = getattr(link, f"host{family}")
    with ping_server(rdma.Address(host, 0), "--device", link.device) as (server, address):
        rping_client(linux, host, address.rpartition(":")[2], size)
        assert server.wait(PATIENCE) == 0, server.stderr.read()
        assert server.stdout.read().startswith(f"{COUNT} answered")
    if size == LARGEST:
        traffic.check_full_packets()


@over(SIW)
@LOOPS
@pytest.mark.parametrize(
    "options",
    [{"crc": False}, {"peer_to_peer": False}, {"max_fpdu": 65535}, {"max_fpdu": 256}],
    ids=str,
)
def test_iwarp_options_in_both_directions(linux, link, monkeypatch, options, pure_python):
    monkeypatch.setenv("ULPS_PURE_PYTHON", pure_python)
    ping_both_ways(linux, link, options)


@over(RXE, RXE_JUMBO)
@LOOPS
def test_roce_without_its_direct_port(linux, link, traffic, monkeypatch, pure_python):
    monkeypatch.setenv("ULPS_PURE_PYTHON", pure_python)
    ping_both_ways(linux, link, {"direct": False})
    traffic.check_full_packets()


def ping_both_ways(linux, link, options):
    async def ping(port):
        async with rdma.open_device(link.device, **options) as device:
            await send_pings(device, link.guest, port, COUNT, LARGEST, lambda *_: None)

    async def answer():
        async with rdma.open_device(link.device, **options) as device, trio.open_nursery() as tasks:
            listener = await rdma.listen(device, link.host, 0)
            tasks.start_soon(
                trio.to_thread.run_sync, rping_client, linux, *listener.address, LARGEST
            )
            assert await answer_pings(await listener.next_request()) == COUNT

    with rping_server(linux, link.guest, LARGEST) as port:
        trio.run(ping, port)
    trio.run(answer)
