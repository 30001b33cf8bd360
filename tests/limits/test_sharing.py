"""A greedy client leaves the others their connections, memory, remembered replies and log."""

import logging
import random
import sys
from contextlib import AsyncExitStack

import pytest
import trio

import ulps
from tests.nfs.v4.asking import mask
from tests.rpc.test_foreign_callers import record, words
from tests.support.commands import ULPS, Server
from tests.targets.test_listening import exchange, listener
from ulps.nfs.v4.wire import attributes
from ulps.rpc import budget, codec, duplicates
from ulps.targets import dispatching, flooding, serve_directory

MIB = 1 << 20
NULL_CALL = record(words(9, 0, 2, 100003, 3, 0, 0, 0, 0, 0))


async def connect_from(stack, host, address):
    stream = await trio.open_tcp_stream(*address, local_address=host)
    return await stack.enter_async_context(stream)


async def test_one_host_cannot_take_the_last_connections(monkeypatch, caplog):
    monkeypatch.setattr(dispatching, "MAX_CONNECTIONS", 8)
    monkeypatch.setattr(dispatching, "FEW_CONNECTIONS", 2)
    async with listener() as address, AsyncExitStack() as stack:

        async def admitted(host, attempts):
            streams = [await connect_from(stack, host, address) for _ in range(attempts)]
            return [await exchange(stream, b"x") for stream in streams].count(b"x")

        assert await admitted("127.0.0.1", 8) == 6
        assert await admitted("127.0.0.2", 1) == 1
        assert await admitted("127.0.0.3", 2) == 1
    assert "refused a connection from 127.0.0.1, which has 6 of the 6 open" in caplog.text


async def test_a_crowd_near_the_descriptor_limit_leaves_files_usable_and_the_log_short(export):
    (export / "file").write_bytes(b"data")
    limited = "sh", "-c", 'ulimit -n 128; exec "$@"', sys.executable, ULPS
    with Server(export, "--no-root-squash", ulps=limited) as server:
        async with ulps.open_filesystem(server.url("tcp")) as files, AsyncExitStack() as stack:
            answered = 0
            for _ in range(200):
                stream = await connect_from(stack, "127.0.0.2", (server.host, server.port))
                answered += bool(await exchange(stream, NULL_CALL))
            assert answered == 128 // 2 * 3 // 4 - 1
            assert await files.read_bytes("file") == b"data"
            async with ulps.open_filesystem(server.url("iwarp")) as newcomer:
                await newcomer.write_bytes("new", b"data")
        assert flooding.MAX_ALIKE <= server.log.count("refused a connection") < 150


@pytest.mark.parametrize("greedy", [["127.0.0.2"], ["127.0.1.1", "127.0.1.2", "127.0.1.3"]])
async def test_one_host_or_all_strangers_get_one_share(nursery, export, monkeypatch, greedy):
    monkeypatch.setattr(budget, "MAX_HOST_HELD", MIB)
    monkeypatch.setattr(budget, "MAX_TOTAL_HELD", 3 * MIB)
    options = {"listen": "127.0.0.1:0", "device": "tcp", "allow": "127.0.0.0/24"}
    server = await nursery.start(
        lambda task_status: serve_directory(export, **options, task_status=task_status)
    )
    address = "127.0.0.1", int(server.urls[0].rstrip("/").rpartition(":")[2])
    async with AsyncExitStack() as stack:
        for host in greedy * 4:
            stream = await connect_from(stack, host, address)
            await stream.send_all(words(1 << 31 | MIB))
        with trio.fail_after(14):  # Before any of them counts as stalled.
            async with ulps.open_filesystem(server.urls[0]) as files:
                assert await files.listdir("/") == []


def flood(cache, host, connection, count):
    for number in range(count):
        cache.add(host, b"%d %d" % (id(connection), number) + bytes(7000), connection)


async def test_remembered_replies_outlast_a_greedy_neighbour():
    cache = duplicates.DuplicateCache()
    kept = cache.add("modest", b"call", duplicates.Calls())
    flood(cache, "modest", neighbour := duplicates.Calls(), 3000)
    assert neighbour.size <= duplicates.MAX_REMEMBERED_PER_CONNECTION
    crowd = [duplicates.Calls() for _ in range(10)]
    for connection in crowd:
        flood(cache, "greedy", connection, 500)
    assert cache.find("modest", b"call") is kept
    assert cache.find("greedy", b"call") is None
    assert sum(each.size for each in [neighbour, *crowd]) <= duplicates.MAX_REMEMBERED


async def test_a_host_that_has_left_gives_up_its_replies_first(mock_clock):
    cache = duplicates.DuplicateCache()
    cache.add("gone", b"call", duplicates.Calls())
    mock_clock.jump(duplicates.QUIET_HOST_SECONDS)
    for connection in [duplicates.Calls() for _ in range(5)]:
        flood(cache, "busy", connection, 500)
    assert cache.find("gone", b"call") is None


def test_new_attribute_masks_compile_nothing_until_they_pay(monkeypatch):
    names = [
        "type",
        "change",
        "size",
        "fileid",
        "files_avail",
        "files_free",
        "maxlink",
        "maxname",
        "mode",
        "numlinks",
    ]
    attributes.unpack(attributes.pack(mask(*names[1:]), range(9)))
    attributes.unpack(attributes.pack(mask(*names[:2]), range(2)))
    compiled, compile_source = [], codec._Source.compile
    monkeypatch.setattr(
        codec._Source, "compile", lambda *what: compiled.append(1) or compile_source(*what)
    )
    generator = random.Random(0)
    for _ in range(300):
        packed = attributes.pack(mask(*generator.sample(names, 5)), range(5))
        assert attributes.unpack(packed) == (0, 1, 2, 3, 4)
    assert len(compiled) < 20  # Only the single attributes, if an earlier test has not used them.
    compiled.clear()
    popular = mask(*names)
    assert len({attributes.pack(popular, range(10)) for _ in range(200)}) == 1
    assert len(compiled) == 2


def test_a_flood_of_one_warning_is_counted_and_hides_no_other():
    sieve = flooding.FloodFilter()

    def logged(time, line=1, level=logging.WARNING):
        entry = logging.LogRecord("ulps", level, "source.py", line, "from %s", ("100%",), None)
        entry.created = time
        return sieve.filter(entry) and entry.getMessage()

    lines = [line for _ in range(1000) if (line := logged(0))]
    assert lines == ["from 100%"] * 19 + ["from 100% (more like this are left out for up to 10 s)"]
    assert logged(1, line=2) == logged(1, level=logging.INFO) == "from 100%"
    assert logged(10) == "from 100% (980 like this were left out)"
