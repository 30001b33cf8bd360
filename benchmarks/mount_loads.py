"""Loads on a mount. It stays, so each load takes new files, or drops the old from the cache."""

import math
import os
import random
import shutil
from contextlib import nullcontext

from benchmarks.contenders import LOAD_TIMEOUT, our_mount
from benchmarks.loads import peak_memory, pieces
from benchmarks.meter import Meter
from benchmarks.pattern import MIB, check, stamp
from benchmarks.stage import evict
from tests.support.commands import run
from tests.support.trees import describe

COMPARE_EVERY = 16 * MIB  # the other pieces are checked by their length and stamp
MEMORY_FILE_COPIES = 8  # of the source file
NOISE = random.Random(0).randbytes(MIB)


def offsets_of(site, copies):
    return range(0, math.ceil(copies * site.size / MIB) * MIB, MIB)


def new_name(site):
    return f"new{next(site.serials)}"


def read_file(site, contender, share):
    mount, offsets = contender(site), offsets_of(site, share)
    path = mount.path / site.source.name
    with site.source.open("rb") as file:
        expected = {
            at: os.pread(file.fileno(), MIB, at) for at in offsets if not at % COMPARE_EVERY
        }
    evict(path)
    site.chill_source()
    buffer = bytearray(MIB)
    with Meter(mount.pids) as meter, path.open("rb", buffering=0) as file:
        for offset in offsets:
            whole = file.readinto(buffer) == MIB
            start = expected.get(offset) or stamp(offset)
            check(whole and buffer.startswith(start), f"wrong data was read at offset {offset}")
    return meter.of_bytes(len(offsets) * MIB)


def stamped_noise(offsets):
    buffer = bytearray(NOISE)
    for offset in offsets:
        buffer[:8] = stamp(offset)
        yield buffer


def write_noise(path, offsets):
    with path.open("wb") as file:
        file.writelines(stamped_noise(offsets))
        file.flush()
        os.fsync(file.fileno())


def check_noise(path, offsets):
    for found, expected in zip(pieces(path), stamped_noise(offsets), strict=True):
        check(found == expected, f"{path} holds wrong data")


def write_file(site, contender, share):
    mount, name, offsets = contender(site), new_name(site), offsets_of(site, share)
    with Meter(mount.pids) as meter:
        write_noise(mount.path / name, offsets)
    check_noise(site.export / name, offsets)
    (mount.path / name).unlink()
    return meter.of_bytes(len(offsets) * MIB)


def untar(site, contender):
    mount, name, tree = contender(site), new_name(site), site.stage.tree
    (mount.path / name).mkdir()
    command = ["tar", "-xf", tree.with_suffix(".tar"), "--no-same-owner", "-C", mount.path / name]
    with Meter(mount.pids) as meter:
        run(*command, timeout=LOAD_TIMEOUT)
    expected = site.keep("tree", lambda: nullcontext(describe(tree)))
    check(describe(site.export / name) == expected, "wrong files were unpacked")
    shutil.rmtree(site.export / name)
    return meter.of_operations(sum(kind == "file" for kind, *_ in expected.values()))


def listed_files(listing):
    """Mode, size and name. Mounts differ on link counts and on the sizes of directories."""
    lines = (line.split() for line in listing.splitlines() if line.startswith("-"))
    return [(words[0], words[4], words[-1]) for words in lines]


def list_tree(site, contender):
    mount, name = contender(site), new_name(site)
    shutil.copytree(site.stage.tree, site.export / name)
    with Meter(mount.pids) as meter:
        listing = run("ls", "-lR", mount.path / name, timeout=LOAD_TIMEOUT).stdout
    expected = listed_files(run("ls", "-lR", site.export / name).stdout)
    check(listed_files(listing) == expected, "the listing is wrong")
    shutil.rmtree(site.export / name)
    return meter.of_operations(len(expected))


def pass_large_file(site):
    """Write a large file through our mount and read it back. Return the processes' peaks."""
    mount, offsets = our_mount(site), offsets_of(site, MEMORY_FILE_COPIES)
    path = mount.path / new_name(site)
    write_noise(path, offsets)
    evict(path)
    check_noise(path, offsets)
    path.unlink()
    return dict(zip(("server", "mount"), map(peak_memory, mount.pids), strict=True))


def memory_of(site, process):
    return site.keep("peaks", lambda: nullcontext(pass_large_file(site)))[process]
