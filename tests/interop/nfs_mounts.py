"""Linux's mounts of our server."""

import re
from contextlib import contextmanager

from tests.support.commands import Server

MOUNTPOINT = "/scratch/linux-client"


def server_for(link, version, export, *, ipv6=False):
    """Only version 3 gets TCP beside RDMA, for MOUNT. Our own client may connect too."""
    host, guest = (link.host6, link.guest6) if ipv6 else (link.host, link.guest)
    devices = {link.device, "tcp"} if version == "3" else {link.device}
    options = ["--allow", guest, "--allow", host, "--no-root-squash"]
    return Server(export, *options, host=host, devices=sorted(devices))


@contextmanager
def mounted(linux, server, link, version, *more_options):
    """Yields a function that runs a script in the mount. Linux must choose 4.2 by itself."""
    linux.take_role("nfs-client")
    host, family = (f"[{server.host}]", "6") if ":" in server.host else (server.host, "")
    protocol = ("tcp" if link.device == "tcp" else "rdma") + family
    options = f"{'proto=' if family else ''}{protocol},port={server.port}"
    options = ",".join([options, *more_options])
    if version != "4.2":
        options += f",vers={version}"
    if version == "3":
        options += f",mountport={server.port},mountproto=tcp{family},nolock"
    linux.run(f"mkdir -p {MOUNTPOINT}; mount -t nfs -o {options} {host}:/ {MOUNTPOINT}")
    try:
        reported = linux.run(f"grep {MOUNTPOINT} /proc/mounts").split()[3].split(",")
        assert {f"proto={protocol}", f"vers={version}"} <= set(reported)
        yield lambda script, **options: linux.run(f"cd {MOUNTPOINT}\n{script}", **options)
    finally:
        linux.run(f"umount {MOUNTPOINT} || {{ umount -fl {MOUNTPOINT}; false; }}")


def successful_operations(linux):
    """The names of those that the mount has sent, and that have not always failed."""
    statistics = linux.run("cat /proc/self/mountstats")
    counts = re.findall(r"^\s+([A-Z_]+): (\d+)(?: \d+){7} (\d+)$", statistics, re.MULTILINE)
    return {name for name, calls, errors in counts if int(calls) > int(errors)}
