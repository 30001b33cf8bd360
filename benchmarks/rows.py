"""What is measured. Each entry is a load and the contender that carries it; ours comes first."""

from dataclasses import dataclass
from functools import partial

from benchmarks import contenders, loads
from benchmarks.pattern import BLOCK, MIB, Pattern

OUR_NFS = partial(contenders.our_nfs, "iwarp")
OUR_MOUNT = partial(contenders.our_mount, "iwarp")
SCATTER = MIB + BLOCK  # a stride that defeats read-ahead; qemu-img has no random offsets


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    entries: list
    most_rounds: int | None = None

    @property
    def is_contest(self):
        return len(self.entries) > 1


def through_api(title, pattern, ours=OUR_NFS, peer=contenders.ganesha_nfs):
    entries = [(partial(loads.our_client, pattern), ours), (partial(loads.qemu_img, pattern), peer)]
    return Row(title, pattern.unit, entries)


def through_mount(title, unit, load, ours=OUR_MOUNT):
    return Row(title, unit, [(load, ours), (load, contenders.sshfs)])


ROWS = {
    "nfs-read": through_api("1 MiB reads, depth 8", Pattern(MIB, 8, MIB, per_mib=2)),
    "nfs-write": through_api("1 MiB writes, depth 8", Pattern(MIB, 8, MIB, per_mib=2, write=True)),
    "nfs-4k-32": through_api("scattered 4 KiB reads, depth 32", Pattern(BLOCK, 32, SCATTER, 50)),
    "nfs-4k-1": through_api("scattered 4 KiB reads, depth 1", Pattern(BLOCK, 1, SCATTER, 20)),
    "mount-read": through_mount("sequential read through a new mount", "MB/s", loads.read_file),
    "mount-write": through_mount("sequential write and fsync", "MB/s", loads.write_file),
    "mount-untar": through_mount("unpacking small files", "files/s", loads.untar),
    "memory": Row(
        "peak memory while 8 times --size (4 GiB) is written and read, on disk; one round",
        "MiB",
        [(loads.peak_memory, "iwarp")],
        most_rounds=1,
    ),
}
