"""Faults from the command line and the configuration file, as libiscsi and libnfs see them."""

from tests.daemon import tables
from tests.daemon.conftest import start_daemon  # noqa: F401 (a fixture)
from tests.support.commands import Server, run, run_ulps
from tests.support.requirements import require_programs
from tests.support.targets import Target


def qemu_io(url, *commands):
    require_programs("qemu-io")
    options = [word for command in commands for word in ("-c", command)]
    done = run("qemu-io", "-f", "raw", "-t", "writeback", *options, url, check=False)
    return done.stdout + done.stderr


def test_libiscsi_sees_the_standard_sense(tmp_path):
    faults = "--fault=medium-error:on=read,count=1", "--fault=no-space:on=write,count=1"
    with Target(tmp_path / "image", "--size=1M", *faults) as target:
        assert "FAULT INJECTION IS ON for disks: no-space:on=write,count=1" in target.log
        said = qemu_io(target.url("tcp"), "read 0 512", "write -P 1 0 512", "write -P 2 512 512")
    assert "(3) ASCQ:" in said
    assert "(0x1100)" in said
    assert "(0x2707)" in said
    assert "write failed: No space left on device" in said
    assert (tmp_path / "image").read_bytes()[:1024] == bytes(512) + b"\2" * 512


def test_libnfs_fails_while_the_faults_last(export, tmp_path):
    require_programs("nfs-cp")
    for path in (export / "old", tmp_path / "local"):
        path.write_bytes(b"data")
    faults = "--fault=medium-error:on=read,count=1", "--fault=no-space:on=write,count=1"
    with Server(export, "--no-root-squash", *faults) as server:
        url = f"nfs://127.0.0.1//{{}}?nfsport={server.port}&mountport={server.port}".format
        for source, to in ((url("old"), tmp_path / "copy"), (tmp_path / "local", url("new"))):
            assert run("nfs-cp", source, to, check=False).returncode
        run("nfs-cp", url("old"), url("good"))
    assert [(export / name).read_bytes() for name in ("new", "good")] == [b"", b"data"]


def test_a_bad_fault_stops_the_command_before_it_creates_anything(tmp_path):
    done = run_ulps("target", tmp_path / "image", "--size=1M", "--fault=loss:rate=2", check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "rate should be from 0 to 1" in done.stderr
    assert not (tmp_path / "image").exists()


def test_a_reload_changes_only_the_faults_that_differ(start_daemon, tmp_path):  # noqa: F811
    def listeners(iscsi, nfs):
        listen = 'listen = "127.0.0.1:0"\nfault = '
        return {"iscsi": f"{listen}{iscsi!r}", "nfs": f"{listen}{nfs!r}"}

    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "file").write_text("data")
    served, once = tables.target(tables.A) + tables.export("files"), "medium-error:count=1"
    daemon = start_daemon(served, **listeners(once, []))
    disk, file = daemon.disk("tcp", tables.A), daemon.export("iwarp", "files/file")
    assert "read failed" in qemu_io(disk, "read 0 512")

    assert daemon.reload(served, **listeners(once, ["medium-error"])) == "reloaded"
    assert "read 512/512" in qemu_io(disk, "read 0 512")
    status = daemon.reload(served, **listeners(once, ["delay"]))
    assert "nfs.fault[0]: the fault 'delay' cannot be used" in status
    assert "Input/output error" in run_ulps("cat", file, check=False).stderr

    assert daemon.reload(served, **listeners(once, [])) == "reloaded"
    assert run_ulps("cat", file).stdout == "data"
    assert "fault injection is off for NFS" in daemon.log
