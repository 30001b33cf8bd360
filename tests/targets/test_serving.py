"""`serve_directory`, as its clients see it."""

import errno
import os
import random
from functools import partial
from urllib.parse import urlsplit

import pytest
import trio

import ulps
from tests.support.routes import only_version
from tests.support.transports import address_of, transport_of
from ulps.nfs.client import Cursor
from ulps.nfs.errors import Status
from ulps.nfs.model import Stability
from ulps.rpc.credentials import NOBODY, Credentials
from ulps.targets import serve_directory

from .helpers import ME, connect, create, put, refused, walk, write


@pytest.fixture
def serve(nursery, export):
    def start(path=export, **options):
        return nursery.start(partial(serve_directory, path, **{"listen": "127.0.0.1:0", **options}))

    return start


async def test_every_url_works_and_rdma_comes_first(serve, export):
    put(export / "file", b"data", 0o644)
    server = await serve(listen=["127.0.0.1:0", "[::1]:0"])
    assert [(urlsplit(url).scheme, urlsplit(url).hostname) for url in server.urls] == [
        (scheme, host) for scheme in ("nfs+rdma", "nfs") for host in ("127.0.0.1", "::1")
    ]
    for url in server.urls:
        async with ulps.open_filesystem(url) as filesystem:
            assert await filesystem.read_bytes("file") == b"data"


@only_version("3")
async def test_writes_around_the_inline_limits_are_stored_exactly(served):
    sizes = [*range(1, 10), *range(724, 1325), *range(3796, 4397), *range(7892, 8493), 1 << 20]
    data = random.Random(9).randbytes((1 << 20) + 1)
    async with connect(served.address, transport_of(served.route)) as client:
        file = (await create(client, b"file")).handle
        for size in sizes:
            part = data[size % 2 :][:size]
            assert (await write(client, file, part)).length == size
            assert (served.path / "file").read_bytes() == part
            assert await client.read(ME, file, 0, 1 << 20 if size < 10 else size) == (part, True)
    async with ulps.open_filesystem(served.url) as filesystem:
        await filesystem.write_bytes("long", data)
        assert await filesystem.read_bytes("long") == (served.path / "long").read_bytes() == data


async def test_large_directory_lists_once_while_another_client_is_served(anywhere, serve):
    names = sorted(b"file-%05d" % n for n in range(20_000))
    directory = os.open(anywhere, os.O_PATH)
    os.close(os.open(names[0], os.O_CREAT, dir_fd=directory))
    for name in names[1:]:
        os.link(names[0], name, src_dir_fd=directory, dst_dir_fd=directory)
    os.close(directory)
    address = address_of((await serve(anywhere, no_root_squash=True)).urls[0])
    listed, progress = [], set()

    async def keep_asking():
        async with connect(address) as other:
            while True:
                await other.getattr(ME, other.root)
                progress.add(len(listed))

    async with connect(address, "iwarp") as client, trio.open_nursery() as nursery:
        nursery.start_soon(keep_asking)
        cursor = Cursor()
        while cursor is not None:
            entries, cursor, _ = await client.readdir(ME, client.root, cursor)
            listed += [entry.name for entry in entries]
        nursery.cancel_scope.cancel()
    assert sorted(listed) == names
    assert len(progress) > 2


async def test_read_only_export_refuses_changes(serve, export):
    path = put(export / "file", b"data", 0o666)
    server = await serve(read_only=True, no_root_squash=True)
    async with connect(address_of(server.urls[0])) as client:
        with refused(Status.ROFS):
            await write(client, await walk(client, "file"), b"x", stability=Stability.FILE_SYNC)
        with refused(Status.ROFS):
            await client.remove(ME, client.root, b"file")
    assert path.read_bytes() == b"data"


async def test_root_is_squashed_by_default(serve, export):
    export.chmod(0o777)
    async with connect(address_of((await serve()).urls[0])) as client:
        made = await create(client, b"file", Credentials(0, 0))
    assert made.attributes.uid == (os.geteuid() or NOBODY.uid)


async def test_denied_client_is_logged_with_the_rule(serve, transport, caplog):
    server = await serve(allow="192.0.2.0/24", device=transport)
    with pytest.raises(PermissionError):
        async with connect(address_of(server.urls[0]), transport):
            pass
    assert caplog.text.count("denied 127.0.0.1: the rule is --allow 192.0.2.0/24") == 1


@pytest.mark.parametrize(
    ("device", "other", "why"), [("tcp", "iwarp", "rejected the RDMA"), ("iwarp", "tcp", "scheme")]
)
async def test_only_the_named_transport_is_served(serve, device, other, why, caplog):
    (url,) = (await serve(device=device)).urls
    async with connect(address_of(url), device):
        pass
    with pytest.raises(OSError, match=why):
        async with connect(address_of(url), other):
            pass
    assert f"it speaks {other}" in caplog.text


async def test_servers_share_a_state_directory(serve, tmp_path):
    roots = []

    async def start():
        async with connect(address_of((await serve(state_dir=tmp_path / "new")).urls[0])) as client:
            roots.append(client.root)

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(start)
    assert len(set(roots)) == 1
    kept = [(path.name, path.stat().st_mode & 0o777) for path in (tmp_path / "new").iterdir()]
    key, *folders = sorted(kept)
    assert key == ("handle-key", 0o600)
    assert [(name[:4], mode) for name, mode in folders] == [("nfs-", 0o700)] * 4


@pytest.mark.parametrize(
    ("stored", "complaint"),
    [(b"", "damaged"), (b"ulps-handle-key 1\n12\n", "damaged"), (b"ulps-handle-key 2\n", "newer")],
)
async def test_unusable_key_is_reported_and_left_alone(serve, tmp_path, stored, complaint):
    key = put(tmp_path / "state/handle-key", stored)
    with pytest.raises(OSError, match=complaint):
        await serve(state_dir=key.parent)
    assert key.read_bytes() == stored


async def test_state_directory_inside_the_export_is_refused(serve, export, tmp_path):
    (tmp_path / "link").symlink_to(export)
    with pytest.raises(OSError, match="inside the export") as caught:
        await serve(state_dir=tmp_path / "link/deep/state")
    assert caught.value.errno == errno.EINVAL
    assert os.listdir(export) == []
