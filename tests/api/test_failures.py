"""Failures are bare `OSError`s with the right errno."""

import errno
import pickle
import socket

import pytest
import trio

import ulps
from tests.api.servers import Full, Wrapper, raises_errno, serving
from tests.support.routes import every_route
from tests.support.transports import nfs_url
from ulps.nfs.errors import Status
from ulps.nfs.export import Grant
from ulps.nfs.model import Permission


async def connect(url, **options):
    async with ulps.open_filesystem(url, **options):
        pass


async def test_error_leaves_the_block_bare_with_its_status(served):
    with pytest.raises(FileNotFoundError) as caught:
        async with ulps.open_filesystem(served.url) as fs:
            await fs.read_bytes("absent")
    assert str(caught.value) == "[Errno 2] No such file or directory: 'absent'"
    assert isinstance(caught.value, ulps.NfsError)
    assert pickle.loads(pickle.dumps(caught.value)).status == Status.NOENT


async def test_refused_connection(route):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionRefusedError):
            await connect(nfs_url(route, f"127.0.0.1:{unlistening.getsockname()[1]}"))


async def test_url_must_name_a_directory(served):
    (served.path / "f").touch()
    with pytest.raises(NotADirectoryError):
        await connect(served.url_of("f"))
    with pytest.raises(FileNotFoundError, match="check the URL's path: '/absent'"):
        await connect(served.url_of("absent"))
    with pytest.raises(ValueError, match="unknown option 'colour'"):
        await connect(served.url, colour="red")


async def test_read_only_export(export, route):
    (export / "f").write_bytes(b"kept")
    grant = Grant(read_only=True, root_squash=False)
    async with (
        serving(Wrapper, export, route, grant=grant) as server,
        ulps.open_filesystem(server.url) as fs,
    ):
        for path, mode in [("f", "r+b"), ("f", "wb"), ("new", "wb")]:
            with raises_errno(errno.EROFS):
                await fs.open(path, mode)
        await fs.makedirs(".", exist_ok=True)
        assert await fs.read_bytes("f") == b"kept"


class Forbidding(Wrapper):
    async def access(self, who, handle):
        return Permission(0), await self.tree.getattr(handle)


@pytest.mark.parametrize("mode", ["rb", "wb", "ab"])
async def test_open_asks_for_permission(export, route, mode):
    (export / "f").write_bytes(b"kept")
    async with (
        serving(Forbidding, export, route) as server,
        ulps.open_filesystem(server.url) as fs,
    ):
        with pytest.raises(PermissionError):
            await fs.open("f", mode)
    assert (export / "f").read_bytes() == b"kept"


async def test_failed_commit_surfaces_at_fsync_close_or_the_end_of_the_block(export, route):
    async def leave_open(url):
        async with ulps.open_filesystem(url) as fs:
            file = await fs.open("closed", "wb")
            await file.write(b"x")
            for call in (file.fsync, file.fsync, file.aclose):
                with raises_errno(errno.ENOSPC):
                    await call()
            assert file.closed
            await (await fs.open("left", "wb")).write(b"x")

    async with serving(Full, export, route) as server:
        with raises_errno(errno.ENOSPC) as caught:
            await leave_open(server.url)
    assert caught.value.filename == "left"


class Silent(Wrapper):
    async def read(self, *_):
        await trio.sleep_forever()


@every_route
async def test_silent_server_times_out(export, route):
    (export / "f").touch()
    async with (
        serving(Silent, export, route) as server,
        ulps.open_filesystem(server.url, timeout=1) as fs,
    ):
        with pytest.raises(TimeoutError):
            await fs.read_bytes("f")


async def test_misuse(served):
    async with ulps.open_filesystem(served.url) as fs:
        for mode in ("r", "rt", "rwb", "rbb", ""):
            with pytest.raises(ValueError, match="invalid mode"):
                await fs.open("f", mode)
        left = await fs.open("f", "x+b")
        with pytest.raises(FileExistsError):
            await fs.open("f", "xb")
        for call in (left.pread(-1, 0), left.pread(1, -1), left.pwrite(b"x", -1)):
            with raises_errno(errno.EINVAL):
                await call
        with raises_errno(errno.EFBIG):
            await left.pwrite(b"xx", (1 << 63) - 1)
        async with await fs.open("f") as closed:
            with raises_errno(errno.EBADF):
                await closed.pwrite(b"x", 0)
        await closed.aclose()
        with pytest.raises(ValueError, match="closed"):
            await closed.pread(1, 0)
    for call in (left.pwrite(b"x", 0), left.pread(1, 0), fs.listdir()):
        with pytest.raises(ValueError, match="closed"):
            await call
