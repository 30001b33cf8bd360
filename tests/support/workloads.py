"""Real programs at work in a directory, each checking its own result.

This file needs only the standard library, so any user on any machine can run it:

    python3 workloads.py DIRECTORY [WORKLOAD...]

On a slow machine, WORKLOADS_SHRINK (a power of two, up to 16) divides the amount of work.
"""

import os
import random
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAMS = ["git", "tar", "rsync", "fio"]
SHRINK = int(os.environ.get("WORKLOADS_SHRINK", "1"))
ROWS_EACH = 200 // SHRINK
TIMEOUT = 600

_ENVIRONMENT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
_GIT = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
# The server may give the files an owner of its own.
_GIT += ["-c", "safe.directory=*"]
_INSERT_ROWS = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], timeout=300, isolation_level=None)
for number in range(int(sys.argv[2])):
    database.execute("BEGIN IMMEDIATE")
    database.execute("INSERT INTO rows VALUES (randomblob(300))")
    database.execute("COMMIT")
database.close()
"""


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | _ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        **options,
    )
    assert done.returncode == 0, f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def make_sample(root):
    generator = random.Random(1813)
    for number, size in enumerate([0, 1, 4095, 70_001, 1_300_003, *range(100, 3000, 100 * SHRINK)]):
        path = root / f"part{number % 3}" / "inner" / f"file {number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(generator.randbytes(size))
        path.chmod([0o644, 0o444, 0o755, 0o600][number % 4])
        os.utime(path, (1_600_000_000, 1_600_000_000 + number))
    (root / "hard").hardlink_to(root / "part1/inner/file 4")
    (root / "soft").symlink_to("part0/inner")
    return root


def describe(root):
    found = {}
    for path in root.rglob("*"):
        status = path.lstat()
        facts = [stat.filemode(status.st_mode)]
        if path.is_symlink():
            facts += [os.readlink(path)]
        elif path.is_file():
            facts += [status.st_nlink, int(status.st_mtime), path.read_bytes()]
        found[path.relative_to(root)] = facts
    return found


def git(place, scratch):
    origin = make_sample(scratch / "origin")
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        run(*_GIT, *command, cwd=origin)
    clone = place / "clone"
    run(*_GIT, "clone", "--no-local", origin, clone)
    (clone / "added").write_text("one more\n")
    for command in (["add", "."], ["commit", "-m", "Add"], ["gc"], ["fsck", "--full", "--strict"]):
        run(*_GIT, *command, cwd=clone)
    assert run(*_GIT, "status", "--porcelain", cwd=clone) == ""
    assert (clone / "hard").read_bytes() == (origin / "hard").read_bytes()
    packs = (clone / ".git/objects/pack").glob("*.pack")
    assert {pack.stat().st_mode & 0o222 for pack in packs} == {0}


def tar(place, scratch):
    sample = make_sample(scratch / "sample")
    run("tar", "-cf", scratch / "in.tar", "-C", scratch, "sample")
    run("tar", "-xpf", scratch / "in.tar", "-C", place)
    assert describe(place / "sample") == describe(sample)
    (scratch / "back").mkdir()
    run("tar", "-cf", scratch / "out.tar", "-C", place, "sample")
    run("tar", "-xpf", scratch / "out.tar", "-C", scratch / "back")
    assert describe(scratch / "back/sample") == describe(sample)


def rsync(place, scratch):
    sample = make_sample(scratch / "sample")
    command = ["rsync", "-aH", "--delete", f"{sample}/", place / "copy"]
    run(*command)
    (sample / "part0/inner/file 0").write_text("changed\n")
    (sample / "part2/inner/file 2").unlink()
    run(*command)
    assert describe(place / "copy") == describe(sample)
    assert run(*command, "--checksum", "--itemize-changes", "--omit-dir-times") == ""


def query(database, script):
    """Run statements in a process of their own, and return the first value of each answer."""
    program = (
        "import sqlite3, sys; database = sqlite3.connect(sys.argv[1], isolation_level=None)\n"
        "for line in sys.argv[2].split(';'): print(*database.execute(line).fetchone() or ())"
    )
    return run(sys.executable, "-c", program, database, script).split()


def insert_rows(databases, rows):
    """Commit `rows` rows one by one through each path, all at the same time."""
    commands = [[sys.executable, "-c", _INSERT_ROWS, path, str(rows)] for path in databases]
    writers = [subprocess.Popen(command) for command in commands]
    try:
        assert [writer.wait(TIMEOUT) for writer in writers] == [0] * len(writers)
    finally:
        for writer in writers:
            writer.kill()


def _sqlite(place, journal, rows_each):
    database = place / "rows.db"
    assert query(database, f"PRAGMA journal_mode={journal}; CREATE TABLE rows (data)") == [journal]
    insert_rows([database, database], rows_each)
    answers = query(database, "SELECT count(*) FROM rows; PRAGMA integrity_check")
    assert answers == [str(2 * rows_each), "ok"]


def sqlite_rollback(place, scratch):
    _sqlite(place, "delete", max(ROWS_EACH // 4, 10))  # Each commit makes and removes a file.


def sqlite_wal(place, scratch):
    _sqlite(place, "wal", ROWS_EACH)


def fio(place, scratch):
    size = (1 << 20) // SHRINK
    jobs = {
        "sequential": f"--rw=write --bs=1M --size={16 * size}",
        "odd": f"--rw=randwrite --bsrange=1k-70k --bs_unaligned --size={4 * size}",
        "mixed": f"--rw=randrw --bs=4k --size={size} --numjobs=2",
        "direct": f"--rw=randwrite --bs=64k --size={2 * size} --direct=1",
        "mapped": f"--rw=randwrite --bs=4k --size={size} --ioengine=mmap",
    }
    shared = ["--verify=crc32c", "--verify_fatal=1", "--randseed=1813", "--fallocate=none"]
    words = [word for name, job in jobs.items() for word in (f"--name={name}", *job.split())]
    run("fio", f"--directory={place}", *shared, *words, cwd=scratch)


WORKLOADS = {job.__name__: job for job in (git, tar, rsync, sqlite_rollback, sqlite_wal, fio)}


def run_workload(name, directory):
    """Work in a new subdirectory of `directory`, and remove it afterwards."""
    place = Path(directory).absolute() / name
    place.mkdir()
    with tempfile.TemporaryDirectory(prefix="ulps-workload-") as scratch:
        WORKLOADS[name](place, Path(scratch))
    shutil.rmtree(place)


if __name__ == "__main__":
    _, directory, *chosen = sys.argv
    for name in chosen or WORKLOADS:
        run_workload(name, directory)
        print(name, "ok", flush=True)
