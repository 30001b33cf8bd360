"""What is measured. Each entry is a load and the contender that carries it; ours comes first."""

from dataclasses import dataclass
from functools import partial

from benchmarks import contenders, loads
from benchmarks.pattern import BLOCK, MIB, Pattern


def our_export(transport, version="3"):
    """Version 3 is what the peer's client, libnfs, speaks."""
    return partial(contenders.exported, partial(contenders.our_nfs, f"{transport}+{version}"))


def our_disk(transport):
    return partial(contenders.our_target, transport)


NFS = our_export("iwarp"), partial(contenders.exported, contenders.ganesha_nfs)
ISER = our_disk("iwarp"), contenders.tuned_tgt
OUR_MOUNT = partial(contenders.our_mount, "iwarp+3")
SCATTER = MIB + BLOCK  # a stride that defeats read-ahead; qemu-img has no random offsets
PATTERNS = {
    "read": ("1 MiB reads, depth 8", Pattern(MIB, 8, MIB, per_mib=2)),
    "write": ("1 MiB writes, depth 8", Pattern(MIB, 8, MIB, per_mib=2, write=True)),
    "4k-32": ("scattered 4 KiB reads, depth 32", Pattern(BLOCK, 32, SCATTER, 50)),
    "4k-1": ("scattered 4 KiB reads, depth 1", Pattern(BLOCK, 1, SCATTER, 20)),
}


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    entries: list
    most_rounds: int | None = None

    @property
    def is_contest(self):
        return len(self.entries) > 1


def through_api(title, pattern, ours, peer):
    entries = [(partial(loads.our_client, pattern), ours), (partial(loads.qemu_img, pattern), peer)]
    return Row(title, pattern.unit, entries)


def among_ours(title, pattern, by_label):
    entries = [
        (partial(loads.our_client, pattern), partial(contenders.labelled, label, contender))
        for label, contender in by_label.items()
    ]
    return Row(title, pattern.unit, entries)


def on_both_devices(title, pattern, ours):
    by_label = {name: ours(name.lower()) for name in ("RoCE", "iWARP")}
    return among_ours(f"{title}, over RoCE", pattern, by_label)


def in_both_versions(title, pattern):
    by_label = {f"v{version}": our_export("iwarp", version) for version in ("4.2", "3")}
    return among_ours(f"{title}, in NFSv4.2", pattern, by_label)


def through_mount(title, unit, load, ours=OUR_MOUNT):
    return Row(title, unit, [(load, ours), (load, contenders.sshfs)])


ROWS = {
    **{f"nfs-{name}": through_api(*load, *NFS) for name, load in PATTERNS.items()},
    "nfs-read-roce": on_both_devices(*PATTERNS["read"], our_export),
    **{f"nfs4-{name}": in_both_versions(*PATTERNS[name]) for name in ("read", "write", "4k-32")},
    "mount-read": through_mount("sequential read through a new mount", "MB/s", loads.read_file),
    "mount-write": through_mount("sequential write and fsync", "MB/s", loads.write_file),
    "mount-untar": through_mount("unpacking small files", "files/s", loads.untar),
    "memory": Row(
        "peak memory while 8 times --size (4 GiB) is written and read, on disk; one round",
        "MiB",
        [(loads.peak_memory, "iwarp+3")],
        most_rounds=1,
    ),
    **{f"iser-{name}": through_api(*load, *ISER) for name, load in PATTERNS.items()},
    "iser-read-roce": on_both_devices(*PATTERNS["read"], our_disk),
    "iser-memory": Row(
        "the target's peak memory while --size is spread over an 8 TiB sparse image; one round",
        "MiB",
        [(loads.peak_target_memory, "iwarp")],
        most_rounds=1,
    ),
}
