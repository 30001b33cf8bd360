"""What is measured. A row sets one trial beside another, and rows share the trials that are equal.

Loads are sized to take about a second in the first group, and half of that in the second.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from benchmarks import contenders, loads, mount_loads, variants
from benchmarks.contenders import OurDisk, OurNfs
from benchmarks.pattern import BLOCK, MIB, Pattern
from benchmarks.stage import Setting

LOOPBACK = Setting("loopback")
VETH = Setting("veth", veth=True)
EXT4 = Setting("ext4", ext4=True)
TWIN = Setting("twin", pure_python=True)
VARIANTS = Setting("variants", variants=True)
RPCBIND = Setting("rpcbind")  # NFS-Ganesha has that of LOOPBACK

GANESHA, TGT = contenders.Ganesha(), contenders.Tgt()
PEER_NAMES = {GANESHA: "NFS-Ganesha", TGT: "tgt"}
ISER, NFS, NFS3 = OurDisk(), OurNfs(), OurNfs(version="3")

READ = Pattern(MIB, depth=8, per_mib=2)
WRITE = replace(READ, write=True)
SMALL_READ = Pattern(BLOCK, depth=32, per_mib=50)
SMALL_WRITE = replace(SMALL_READ, per_mib=40, write=True)
LONE_READ = Pattern(BLOCK, depth=1, per_mib=10)
SHORT_READ = replace(READ, per_mib=1)
SHORT_WRITE = replace(WRITE, per_mib=1)
SHORT_SMALL_READ = replace(SMALL_READ, per_mib=20)
COLD_READ = replace(READ, per_mib=0.5)
SYNCED_WRITE = replace(WRITE, per_mib=0.25, synced=True)


@dataclass(frozen=True)
class Trial:
    """A call of `load` with a site and `arguments`."""

    load: Callable
    arguments: tuple = ()
    setting: Setting = LOOPBACK
    label: str = field(default="ulps", compare=False)
    once: bool = False


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    ours: Trial
    beside: Trial | None = None
    must_reach: float | None = None
    goal: float | None = None

    @property
    def trials(self):
        return [self.ours, self.beside] if self.beside else [self.ours]


def unit_of(pattern):
    return "MB/s" if pattern.is_bulk else "requests/s"


def api(pattern, server, setting=LOOPBACK, label="ulps"):
    return Trial(loads.our_client, (pattern, server), setting, label)


def contest(title, pattern, ours, peer, *marks, setting=LOOPBACK):
    theirs = Trial(loads.qemu_img, (pattern, peer), setting, PEER_NAMES[peer])
    return Row(title, unit_of(pattern), api(pattern, ours, setting), theirs, *marks)


def among_ours(title, pattern, ours, other, label, setting=LOOPBACK):
    beside = api(pattern, other, label=label)
    return Row(title, unit_of(pattern), api(pattern, ours, setting), beside)


def twin(title, device, per_mib):
    """The twin is slower, so it is given less to read."""
    ours = api(replace(READ, per_mib=per_mib), OurDisk(device), TWIN)
    return Row(title, "MB/s", ours, api(SHORT_READ, OurDisk(device), label="C"))


def same_client(title, load, pattern, ours, peer):
    theirs = Trial(load, (pattern, peer), label=PEER_NAMES[peer])
    setting = RPCBIND if peer is GANESHA else LOOPBACK
    return Row(title, unit_of(pattern), Trial(load, (pattern, ours), setting), theirs)


def mounts(title, load, *marks, share=None, setting=LOOPBACK):
    """A load that moves a `share` of the source file is rated in bytes, and any other in files."""
    rest = (share,) if share else ()
    ours = Trial(load, (contenders.our_mount, *rest), setting)
    theirs = Trial(load, (contenders.sshfs, *rest), setting, "sshfs")
    return Row(title, "MB/s" if share else "files/s", ours, theirs, *marks)


def verbs(title, device, *marks, copies=2, setting=LOOPBACK):
    ours = Trial(loads.rdma_write, (copies, device), setting)
    return Row(title, "MB/s", ours, Trial(loads.iperf3, (2,), setting, "iperf3"), *marks)


def crowd(protocol, server, clients):
    pattern = replace(LONE_READ, per_mib=4 if clients == 1 else 10, clients=clients)
    title = f"{protocol} 4 KiB read, {clients} client{'s' * (clients > 1)} at depth 1"
    return Row(title, unit_of(pattern), api(pattern, server))


def memory(title, load, *arguments):
    return Row(f"Peak memory of {title}", "MiB", Trial(load, arguments, EXT4, once=True))


MAIN = {
    "iser-read": contest("iSER 1 MiB read, depth 8", READ, ISER, TGT, 1.0, 1.5),
    "iser-write": contest("iSER 1 MiB write, depth 8", WRITE, ISER, TGT, 1.0, 1.5),
    "iser-4k-32": contest("iSER 4 KiB read, depth 32", SMALL_READ, ISER, TGT, 1.0, 1.5),
    "iser-4k-write": contest("iSER 4 KiB write, depth 32", SMALL_WRITE, ISER, TGT, 1.0, 1.5),
    "iser-4k-1": contest("iSER 4 KiB read, depth 1", LONE_READ, ISER, TGT, 0.7, 1.0),
    "nfs-read": contest("NFS 1 MiB read, depth 8", READ, NFS, GANESHA, 0.8, 1.25),
    "nfs-write": contest("NFS 1 MiB write, depth 8", WRITE, NFS, GANESHA, 0.8, 1.25),
    "nfs-4k-32": contest("NFS 4 KiB read, depth 32", SMALL_READ, NFS, GANESHA, 1.0, 1.5),
    "nfs-4k-1": contest("NFS 4 KiB read, depth 1", LONE_READ, NFS, GANESHA, 0.7, 1.0),
    "mount-read": mounts("Mount: sequential read", mount_loads.read_file, 1.25, 2.0, share=1),
    "mount-write": mounts("Mount: sequential write", mount_loads.write_file, 1.25, 2.0, share=1),
    "mount-untar": mounts("Mount: untar small files", mount_loads.untar, 0.7, 1.0),
    "mount-ls": mounts("Mount: `ls -lR`", mount_loads.list_tree, 0.7, 1.0),
    "rdma-iwarp": verbs("RDMA Write, 1 MiB, iWARP", "iwarp", 0.6, 0.9),
    "rdma-roce": verbs("RDMA Write, 1 MiB, RoCE", "roce", 0.45, 0.8),
    "nfs3-4k-32": contest("NFSv3 4 KiB read, depth 32", SMALL_READ, NFS3, GANESHA),
    "nfs3-4k-1": contest("NFSv3 4 KiB read, depth 1", LONE_READ, NFS3, GANESHA),
    "nfs4-read": among_ours("NFSv4.2 1 MiB read", READ, NFS, NFS3, "v3"),
    "nfs4-write": among_ours("NFSv4.2 1 MiB write", WRITE, NFS, NFS3, "v3"),
    "nfs4-4k-32": among_ours("NFSv4.2 4 KiB read, depth 32", SMALL_READ, NFS, NFS3, "v3"),
    "iser-read-roce": among_ours("iSER 1 MiB read, RoCE", READ, OurDisk("roce"), ISER, "iWARP"),
    "nfs-read-roce": among_ours("NFS 1 MiB read, RoCE", READ, OurNfs("roce"), NFS, "iWARP"),
}

PROTOCOLS = {"iSER": (ISER, TGT), "NFS": (NFS, GANESHA)}
OVER_TCP = {"iSCSI": (OurDisk("tcp"), TGT), "NFSv3": (OurNfs("tcp"), GANESHA)}
TCP_LOADS = {
    "read": ("1 MiB read", SHORT_READ),
    "write": ("1 MiB write", SHORT_WRITE),
    "4k-32": ("4 KiB read, depth 32", SHORT_SMALL_READ),
}


def bulk_rows(setting, read, write):
    """`read` and `write` are each a description and a pattern."""
    rows = {}
    for verb, (action, pattern), mount_load in (
        ("read", read, mount_loads.read_file),
        ("write", write, mount_loads.write_file),
    ):
        for protocol, servers in PROTOCOLS.items():
            title = f"{setting.name}: {protocol} 1 MiB {action}"
            row = contest(title, pattern, *servers, setting=setting)
            rows[f"{setting.name}-{protocol.lower()}-{verb}"] = row
        title = f"{setting.name}: mount, sequential {action}"
        rows[f"{setting.name}-mount-{verb}"] = mounts(title, mount_load, share=0.4, setting=setting)
    return rows


ALSO = {
    **bulk_rows(VETH, ("read", SHORT_READ), ("write", SHORT_WRITE)),
    "veth-rdma-iwarp": verbs("veth: RDMA Write, iWARP", "iwarp", copies=1, setting=VETH),
    "veth-rdma-roce": verbs("veth: RDMA Write, RoCE", "roce", copies=1, setting=VETH),
    **bulk_rows(EXT4, ("cold read", COLD_READ), ("synced write", SYNCED_WRITE)),
    **{
        f"qemu-{protocol.lower()}-{name}": same_client(
            f"`qemu-img bench`: {protocol} {action}", loads.qemu_img, pattern, *servers
        )
        for protocol, servers in OVER_TCP.items()
        for name, (action, pattern) in TCP_LOADS.items()
    },
    "iscsi-perf-read": same_client(
        "`iscsi-perf`: 1 MiB read", loads.iscsi_perf, READ, *OVER_TCP["iSCSI"]
    ),
    "iscsi-perf-4k-32": same_client(
        "`iscsi-perf`: 4 KiB read, depth 32", loads.iscsi_perf, SMALL_READ, *OVER_TCP["iSCSI"]
    ),
    "no-crc": among_ours(
        "iSER 1 MiB read, CRC off", SHORT_READ, OurDisk(variants.NO_CRC), ISER, "CRC on", VARIANTS
    ),
    "twin-iwarp": twin("iSER 1 MiB read, Python twin, iWARP", "iwarp", per_mib=0.5),
    "twin-roce": twin("iSER 1 MiB read, Python twin, RoCE", "roce", per_mib=0.125),
    "roce-small-buffer": Row(
        f"iSER 1 MiB read, RoCE, buffer of {variants.USUAL_RMEM_MAX} bytes",
        "MB/s",
        api(replace(READ, per_mib=0.25), OurDisk(variants.SMALL_BUFFER), VARIANTS),
        api(SHORT_READ, OurDisk("roce"), label="default"),
    ),
    **{
        f"clients-{protocol.lower()}-{clients}": crowd(protocol, ours, clients)
        for protocol, (ours, _) in PROTOCOLS.items()
        for clients in (1, 10, 100)
    },
    "memory-server": memory("`ulps serve`", mount_loads.memory_of, "server"),
    "memory-mount": memory("`ulps mount`", mount_loads.memory_of, "mount"),
    "memory-target": memory("`ulps target`", loads.target_memory),
    "ls": Row("`ulps ls`, start to exit (must stay under 600)", "ms", Trial(loads.list_export)),
}

GROUPS = {"main": MAIN, "also": ALSO}
