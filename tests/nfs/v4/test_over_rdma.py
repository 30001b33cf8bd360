"""Compounds whose data travels in chunks."""

import random
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import urlsplit

import pytest

import rdma
from tests.support.transports import RDMA_TRANSPORTS
from tests.support.trees import MIB
from tests.targets.helpers import put
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.compound import Call, compound_of
from ulps.rpc.client import open_rpc_client
from ulps.rpc.rdma_client import connect_over_rdma
from ulps.rpc.rdma_wire import INLINE_SIZE
from ulps.targets import serve_directory

from .asking import entries, mask, reading, unpacked, writing
from .speaking import ME, Speaker, results_of, walk

SMALLEST_INLINE_SIZE = 1024
SIZE = ops.GETATTR, mask("size")


@pytest.fixture(params=RDMA_TRANSPORTS)
async def connect(request, nursery, export, tmp_path):
    options = {"device": request.param, "no_root_squash": True, "state_dir": tmp_path / "state"}
    server = await nursery.start(partial(serve_directory, export, listen="127.0.0.1:0", **options))
    port = urlsplit(str(server.urls[0])).port

    @asynccontextmanager
    async def connect(inline_size):
        async with rdma.open_device(request.param) as device:
            link = partial(connect_over_rdma, device, "127.0.0.1", port, inline_size)
            async with open_rpc_client(link, "the server", 30) as rpc:
                yield await Speaker(rpc).begin()

    return connect


async def read_then_getattr(speaker, put_file, length):
    steps = [speaker.sequence(), put_file, reading(0, length), SIZE]
    call = Call(b"", 2, [(operation.number, value) for operation, value in steps])
    procedure = compound_of(*(operation for operation, _ in steps))
    *_, read, attributes = results_of(await speaker.rpc.call(procedure, ME, call, length))
    return read.data, unpacked(attributes)["size"]


@pytest.mark.parametrize("limit", [SMALLEST_INLINE_SIZE, INLINE_SIZE])
async def test_data_is_followed_by_getattr_around_the_inline_limit(connect, export, limit):
    path = put(export / "file")
    async with connect(limit) as speaker:
        file = ops.PUTFH, await speaker.handle(b"file")
        for size in (*range(1, 10), *range(limit - 500, limit + 301), MIB, MIB + 1):
            data = random.Random(size).randbytes(size)
            *_, written, attributes = await speaker.each(file, writing(data), SIZE)
            data = data[:MIB]
            assert (written.length, unpacked(attributes)) == (len(data), {"size": len(data)})
            assert path.read_bytes() == data
            assert await read_then_getattr(speaker, file, len(data)) == (data, len(data))


async def test_long_replies_go_through_a_reply_chunk(connect, export):
    names = {put(export / "many" / f"{n:0200}").name.encode() for n in range(500)}
    (export / "empty").mkdir()
    (export / "link").symlink_to("t" * 3000)
    async with connect(SMALLEST_INLINE_SIZE) as speaker:
        assert await entries(speaker, walk(b"empty")) == {}  # offers a chunk, and needs none
        assert (await entries(speaker, walk(b"many"), "size", size=32768)).keys() == names
        assert await speaker.ok(*walk(b"link"), ops.READLINK) == b"t" * 3000
