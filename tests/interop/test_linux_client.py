"""Linux mounts our server."""

import os
import random
import shutil
import sys
import textwrap

import pytest

from tests.interop.links import BOTH_FABRICS, OTHER_ROUTES, ROUTES, RXE, SIW, TCP, along
from tests.interop.linux import GuestError
from tests.interop.locks import check_locks_exclude_each_other
from tests.interop.nfs_mounts import MOUNTPOINT, mounted, server_for, successful_operations
from tests.support import workloads
from tests.support.commands import ULPS, ServerProcess
from tests.support.trees import MIB, describe

RETRIES_EXCEEDED = "non-flush error status = 12"  # how rxe logs IB_WC_RETRY_EXC_ERR
WORKLOAD_TIMEOUT = 400


@pytest.fixture
def server(linux, export, link, version):
    with server_for(link, version, export) as running:
        yield running


@pytest.fixture
def in_mount(linux, server, link, version):
    with mounted(linux, server, link, version) as run:
        yield run


def python(program):
    return f"{sys.executable} -IS - <<'END'\n{textwrap.dedent(program)}\nEND"


@along(*BOTH_FABRICS)
def test_plain_mount_on_the_standard_port(linux, link, version, export):
    server = server_for(link, version, export)
    server.port = 20049
    with server, mounted(linux, server, link, version) as in_mount:
        in_mount("echo hello > file")
    assert (export / "file").read_text() == "hello\n"


@along((SIW, "4.0"), (RXE, "4.0"))
def test_version_is_refused(linux, server, link, version):
    with (
        pytest.raises(GuestError, match="Protocol not supported"),
        mounted(linux, server, link, version),
    ):
        pass


@along(*ROUTES, (SIW, "3"))
def test_tree_is_written_and_removed(in_mount, traffic, export, tree, guest_tree):
    in_mount(f"cp -r {guest_tree} tree")
    assert describe(export / "tree") == describe(tree)
    traffic.check_full_packets()
    in_mount("rm -r tree")
    assert list(export.iterdir()) == []


@along(*ROUTES, (SIW, "3"))
def test_tree_is_read(in_mount, export, tree, guest_tree):
    shutil.copytree(tree, export / "tree", symlinks=True)
    in_mount(f"diff -r --no-dereference {guest_tree} tree")


@along(*OTHER_ROUTES, (SIW, "4.1"))
def test_direct_io_at_odd_offsets(in_mount, export, tree, guest_tree):
    name = f"sizes/{MIB + 1}"
    in_mount(f"""
        dd if={guest_tree}/{name} of=file bs=70001 oflag=direct status=none
        dd if=file bs=33333 iflag=direct status=none | cmp - {guest_tree}/{name}
    """)
    assert (export / "file").read_bytes() == (tree / name).read_bytes()


@along((SIW, "4.2"), (RXE, "4.1"), (TCP, "3"))
def test_names_and_attributes_change(in_mount, export):
    in_mount("""
        mkdir directory; echo 0123456789 > first; ln first second; mv second directory/third
        truncate -s 4 first; chown 12:34 first; chmod 640 first; touch -d @1000000000.5 first
        mkfifo fifo; mknod device c 1 3
    """)
    status = (export / "directory/third").stat()
    assert (status.st_mode, status.st_nlink, status.st_size) == (0o100640, 2, 4)
    assert (status.st_uid, status.st_gid, status.st_mtime) == (12, 34, 1000000000.5)
    assert (export / "fifo").is_fifo()
    assert (export / "device").stat().st_rdev == os.makedev(1, 3)
    volume = os.statvfs(export)
    blocks, block_size = map(int, in_mount("stat -f -c '%b %S' .").split())
    assert abs(blocks * block_size - volume.f_blocks * volume.f_frsize) < block_size


@along((SIW, "4.2"), (RXE, "3"), (TCP, "3"))
def test_mount_outlives_a_killed_server(linux, in_mount, server, export):
    in_mount("mkdir directory; echo before > directory/file")
    server.kill()
    server.start()
    in_mount("echo after >> directory/file")
    assert (export / "directory/file").read_text() == "before\nafter\n"
    # No reset comes over RoCE, so Linux learns of the death by running out of retries.
    assert [line for line in linux.take_kernel_errors() if RETRIES_EXCEEDED not in line] == []


@along((SIW, "3"), (RXE, "4.2"))
def test_ipv6(linux, link, version, export, tree, guest_tree):
    with (
        server_for(link, version, export, ipv6=True) as server,
        mounted(linux, server, link, version) as in_mount,
    ):
        in_mount(f"cp {guest_tree}/sizes/{MIB + 1} file")
    assert (export / "file").read_bytes() == (tree / f"sizes/{MIB + 1}").read_bytes()


@along(*BOTH_FABRICS, (SIW, "3"))
@pytest.mark.parametrize("name", ["git", "sqlite_rollback"])
def test_workload(in_mount, name):
    command = f"WORKLOADS_SHRINK=16 TMPDIR=/dev/shm {sys.executable} {workloads.__file__} . {name}"
    assert in_mount(command, timeout=WORKLOAD_TIMEOUT) == f"{name} ok\n"


@along(*BOTH_FABRICS, (SIW, "4.1"))
async def test_locks_exclude_each_other(linux, in_mount, server, link, export):
    (export / "file").touch()
    await check_locks_exclude_each_other(linux, f"{MOUNTPOINT}/file", server.url(link.device))


@along(*BOTH_FABRICS)
def test_space_is_allocated_freed_sought_and_copied(linux, in_mount, export):
    data = random.Random(7862).randbytes(3 * MIB)
    (export / "holed").write_bytes(data)
    offsets = in_mount(
        f"fallocate -l {MIB} reserved; fallocate -p -o {MIB} -l {MIB} holed\n"
        + python(f"""
            import os
            holed, copy = os.open("holed", os.O_RDONLY), os.open("copy", os.O_WRONLY | os.O_CREAT)
            print(os.lseek(holed, 0, os.SEEK_HOLE), os.lseek(holed, {MIB}, os.SEEK_DATA))
            print(os.copy_file_range(holed, copy, {MIB - 5}, {2 * MIB + 5}, 3))
        """)
    )
    assert list(map(int, offsets.split())) == [MIB, 2 * MIB, MIB - 5]
    reserved = (export / "reserved").stat()
    assert reserved.st_size == MIB <= reserved.st_blocks * 512
    assert (export / "holed").read_bytes() == data[:MIB] + bytes(MIB) + data[2 * MIB :]
    assert (export / "copy").read_bytes() == bytes(3) + data[2 * MIB + 5 :]
    assert {"ALLOCATE", "DEALLOCATE", "SEEK", "COPY"} <= successful_operations(linux)


@along(*BOTH_FABRICS)
def test_extended_attributes(in_mount, export):
    file = export / "file"
    file.touch()
    os.setxattr(file, "user.ours", b"odd" * 333)
    os.setxattr(file, "user.doomed", b"")
    in_mount(
        python("""
            import os
            assert sorted(os.listxattr("file")) == ["user.doomed", "user.ours"]
            assert os.getxattr("file", "user.ours") == b"odd" * 333
            os.removexattr("file", "user.doomed")
            os.setxattr("file", "user.theirs", b"\\0\\xff!" * 667, os.XATTR_CREATE)
        """)
    )
    assert sorted(os.listxattr(file)) == ["user.ours", "user.theirs"]
    assert os.getxattr(file, "user.theirs") == b"\0\xff!" * 667


class Daemon(ServerProcess):
    def command_line(self):
        return self._command


@along(*BOTH_FABRICS)
def test_pseudo_filesystem_leads_to_each_export(linux, link, version, tmp_path):
    configuration = tmp_path / "ulps.toml"
    tables = f"""
        version = 1
        state_dir = "state"
        nfs = {{ listen = "{link.host}:0", device = ["{link.device}"] }}
    """
    for name, path in {"first": "/first", "second": "/deep/er/second"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "name").write_text(f"{name}\n")
        tables += f"""
            [[export]]
            path = "{path}"
            directory = "{name}"
            client = [{{ allow = "{link.guest}", root_squash = false }}]
        """
    configuration.write_text(tables)
    with (
        Daemon([ULPS, "daemon", "--config", configuration], host=link.host) as daemon,
        mounted(linux, daemon, link, version) as in_mount,
    ):
        files = in_mount("find . -type f | sort").split()
        assert files == ["./deep/er/second/name", "./first/name"]
        in_mount("mv first/name deep/er/second/moved")
        assert in_mount("cd deep/er/second; ls ../../..").split() == ["deep", "first"]
        with pytest.raises(GuestError, match="Read-only file system"):
            in_mount("mkdir deep/new")
    assert list((tmp_path / "first").iterdir()) == []
    assert (tmp_path / "second/moved").read_text() == "first\n"
