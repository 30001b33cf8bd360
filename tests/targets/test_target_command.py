"""`ulps target` and `serve_disks`."""

import errno
import os
import re
from functools import partial

import pytest

import ulps
from rdma.nurseries import open_background_nursery
from tests.support.commands import ULPS, run, run_ulps
from tests.support.requirements import require_programs, require_root
from tests.support.targets import Target
from tests.support.transports import TRANSPORTS
from ulps.iscsi.secrets import read_secret
from ulps.targets import BackingStore, MemoryStore

IQN = "iqn.2026-01.test:disk"
SECRET = "ab#c d&e%f@12345"


async def test_each_lun_is_announced_and_sigterm_keeps_what_was_written(tmp_path):
    images = [tmp_path / "a.img", tmp_path / "b.img"]
    with Target(*images, "--size", "1M", "--iqn", IQN.upper()) as target:
        assert target.urls == [
            f"{scheme}://127.0.0.1:{target.port}/{IQN}/{lun}{query}"
            for scheme, query in [("iser", ""), ("iser", "?device=roce"), ("iscsi", "")]
            for lun in (0, 1)
        ]
        async with ulps.open_disk(target.urls[1]) as disk:
            await disk.pwrite(b"hello", 0)
        assert target.stop() == 0
    assert [image.read_bytes()[:5] for image in images] == [bytes(5), b"hello"]


def test_names_survive_a_restart_and_differ_between_images(tmp_path):
    require_programs("iscsi-inq")

    def names(image):
        with Target(image, "--size", "1M") as target:
            inquiry = partial(run, "iscsi-inq", target.url("tcp"), "-e", 1, "-c", text=False)
            return target.iqn, inquiry(0x80).stdout, inquiry(0x83).stdout

    (tmp_path / "link").symlink_to("a.img")
    first = names(tmp_path / "a.img")
    assert names(tmp_path / "link") == first
    assert not set(names(tmp_path / "b.img")) & set(first)


async def test_a_partial_last_block_is_left_alone(tmp_path):
    image = tmp_path / "odd.img"
    image.write_bytes(b"x" * 9000)
    with Target(image, "--block-size", 4096) as target:
        async with ulps.open_disk(target.url()) as disk:
            assert (disk.size, disk.block_size) == (8192, 4096)
            await disk.pwrite(bytes(8192), 0)
        assert "last 808 bytes" in target.log
    assert image.read_bytes() == bytes(8192) + b"x" * 808


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "give a size"),
        (["--size", "1GB"], "is not a size"),
        (["--size", "100"], "less than one block"),
        (["--size", "1M", "--block-size", "1000"], "use 512"),
        (["--size", "1M", "--iqn", "disk"], "not an iSCSI name"),
        (["--size", "1M", "--chap-user", "u"], "ULPS_CHAP_SECRET"),
        (["--size", "1M", "--chap-secret-file", "f"], "--chap-user"),
        (["--size", "1M", "--listen", "0.0.0.0:0"], "--allow"),
    ],
)
def test_a_mistake_is_one_line_and_creates_nothing(tmp_path, options, message):
    done = run_ulps("target", "new.img", *options, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(f"ulps: .*{message}.*\n", done.stderr)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("source", ["file", "environment"])
async def test_chap_guards_login_and_discovery(tmp_path, source):
    (tmp_path / "secret").write_text(f"{SECRET}\n")
    options = ["--chap-secret-file", tmp_path / "secret"] if source == "file" else []
    env = {"ULPS_CHAP_SECRET": SECRET} if source == "environment" else None
    image = [tmp_path / "a.img", "--size", "1M"]
    with Target(*image, "--chap-user", "0xcafe", *options, env=env) as target:
        for transport in TRANSPORTS:
            async with ulps.open_disk(target.url(transport), user="0xcafe", secret=SECRET) as disk:
                assert disk.size == 1 << 20
            with pytest.raises(PermissionError):
                async with ulps.open_disk(target.url(transport)):
                    pass
        assert run_ulps("discover", target.address, check=False).returncode == 1
        assert SECRET not in target.log + "".join(target.urls)


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_full_backing_disk_refuses_writes_and_keeps_the_rest(tmp_path, transport):
    require_root()
    require_programs("unshare", "mount")
    script = 'mount -t tmpfs -o size=256k tmpfs "$0" && exec "$@"'
    confined = ["unshare", "--mount", "sh", "-c", script, tmp_path, ULPS]
    kept = b"k" * (256 << 10)
    with Target(tmp_path / "a.img", "--size", "8M", ulps=confined) as target:
        async with ulps.open_disk(target.url(transport)) as disk:
            await disk.pwrite(kept, 0)
            with pytest.raises(OSError, match=rf"Errno {errno.ENOSPC}\b"):
                await disk.pwrite(b"n" * 4096, 1 << 20)
            await disk.flush()
            assert await disk.pread(len(kept), 0) == kept
            await disk.discard(0, 8192)
            await disk.pwrite(b"n" * 4096, 1 << 20)
            assert await disk.pread(4096, 1 << 20) == b"n" * 4096


@pytest.mark.parametrize("ending", ["", "\n", "\r\n", "\r", "\n\n", "\n  \n"])
def test_a_secret_file_may_end_as_any_editor_ends_it(tmp_path, ending):
    path = tmp_path / "secret"
    path.write_bytes(f" {SECRET} {ending}".encode("utf-8-sig"))
    assert read_secret(path) == f" {SECRET} ".encode()
    path.write_bytes(f"{SECRET}{ending}".encode("utf-16"))
    with pytest.raises(OSError, match="save it as UTF-8"):
        read_secret(path)


class Letters(BackingStore):
    size, flushes = 4096, 0

    async def read(self, offset, buffer):
        buffer[:] = b"L" * len(buffer)

    async def write(self, offset, data):
        raise OSError(errno.EIO, "unwritable")

    async def flush(self):
        self.flushes += 1


async def test_stores_are_served_and_flushed_at_the_end(tmp_path):
    letters = Letters()
    stores = [MemoryStore(8192), letters]
    serve = partial(ulps.targets.serve_disks, stores, listen="127.0.0.1:0", state_dir=tmp_path)
    async with open_background_nursery() as nursery:
        server = await nursery.start(serve)
        for url, content in zip(server.urls, [bytes(8192), b"L" * 4096] * 2, strict=True):
            async with ulps.open_disk(url) as disk:
                assert await disk.pread(disk.size, 0) == content
        before = letters.flushes
    assert letters.flushes == before + 1
