"""Who is measured. Each server, client and mount starts when first needed at a site, and stays."""

import ctypes
import json
import os
import select
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import variants
from benchmarks.meter import Meter
from benchmarks.pattern import check
from benchmarks.stage import CLIENT_ADDRESS
from tests.support.commands import ULPS, Server, background, end, run, wait_until
from tests.support.ganesha import ganesha, listening
from tests.support.namespaces import mount
from tests.support.targets import Target
from tests.support.tgt import tgt
from tests.support.transports import TRANSPORTS

LOAD_TIMEOUT = 600
SFTP_PORT = 2222
RPCBIND_PORT = 111
RPC_PROGRAMS = {"NFS": 100003, "MOUNT": 100005}


@dataclass(frozen=True)
class Endpoint:
    pids: list
    url: str
    name: str | None = None  # of a file under `url`, where our client needs it apart


@dataclass(frozen=True)
class Mounted:
    pids: list
    path: Path


def next_line(process):
    readable, _, _ = select.select([process.stdout], [], [], LOAD_TIMEOUT)
    line = process.stdout.readline() if readable else b""
    check(line, f"{process.args} ended or stalled")
    return line.decode().strip()


def ulps_command(site):
    return (sys.executable, "-m", variants.__name__) if site.setting.variants else (ULPS,)


def server_options(site):
    """Arguments and keywords for `Server` and `Target`."""
    devices = [variants.NO_CRC, variants.SMALL_BUFFER] if site.setting.variants else TRANSPORTS
    arguments = ["--allow", CLIENT_ADDRESS] if site.setting.veth else []
    return arguments, {"host": site.host, "ulps": ulps_command(site), "devices": devices}


@contextmanager
def start_client(site):
    command = [sys.executable, "-m", "benchmarks.client"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=os.environ | site.environment, **pipes) as process:
        try:
            yield process
        finally:
            end(process)


def ask_client(site, job, pids, **arguments):
    """Have client.py do a job, and return its `Meter`."""
    # A process for each kind, so that what a command sets up never reaches the API's client.
    process = site.keep(("client", job), lambda: start_client(site), client=True)
    process.stdin.write(json.dumps([job, pids, arguments]).encode() + b"\n")
    return Meter(**json.loads(next_line(process)))


@contextmanager
def rpcbind_for(port):
    """qemu-img takes no port for NFS, so tell an rpcbind of our own where the server is."""
    mount("tmpfs", "/run", "tmpfs")  # in this process's private mount table
    with background("rpcbind", "-f") as process:
        wait_until(lambda: listening(RPCBIND_PORT), "rpcbind")
        tirpc = ctypes.CDLL("libtirpc.so.3")
        for name, program in RPC_PROGRAMS.items():
            words = map(ctypes.c_ulong, (program, 3))
            check(tirpc.pmap_set(*words, socket.IPPROTO_TCP, port), f"rpcbind refused {name}")
        yield process


@dataclass(frozen=True)
class OurNfs:
    device: str = "iwarp"
    version: str = ""  # negotiated

    def server(self, site):
        arguments, keywords = server_options(site)
        return site.keep(
            "serve", lambda: Server(site.export, "--no-root-squash", *arguments, **keywords)
        )

    def reach(self, site, path):
        server = self.server(site)
        if self.device == "tcp":
            site.keep("rpcbind", lambda: rpcbind_for(server.port))
            return Endpoint([server.process.pid], f"nfs://{site.host}//{path.name}")
        route = f"{self.device}+{self.version}" if self.version else self.device
        return Endpoint([server.process.pid], server.url(route), path.name)


@dataclass(frozen=True)
class OurDisk:
    device: str = "iwarp"

    def reach(self, site, path):
        images = [site.source, site.sink]
        arguments, keywords = server_options(site)
        target = site.keep(
            "target", lambda: Target(*images, *arguments, env=site.environment, **keywords)
        )
        unit = f"{target.address}/{target.iqn}/{images.index(path)}"
        url = f"iscsi://{unit}" if self.device == "tcp" else f"iser://{unit}?device={self.device}"
        return Endpoint([target.process.pid], url)


class Ganesha:
    def reach(self, site, path):
        server = site.keep("ganesha", lambda: ganesha(site.export, site.scratch, site.host))
        return Endpoint([server.pid], f"nfs://{site.host}{path}")


class Tgt:
    @contextmanager
    def start(self, site):
        with tgt(site.source, site.scratch, host=site.host, stderr=subprocess.DEVNULL) as peer:
            peer.admin("new", "logicalunit", "--tid", 1, "--lun", 2, "-b", site.sink)
            yield peer

    def reach(self, site, path):
        peer = site.keep("tgt", lambda: self.start(site))
        lun = 1 if path == site.source else 2
        return Endpoint([peer.pid], f"{peer.url.rpartition('/')[0]}/{lun}")


@contextmanager
def mounted(server, mountpoint, *command):
    mountpoint.mkdir()
    with background(*command, mountpoint, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: process.poll() is not None or mountpoint.is_mount(), "the mount")
        check(process.poll() is None, f"{command[0]} could not mount")
        try:
            yield Mounted([server.pid, process.pid], mountpoint)
        finally:
            run("fusermount3", "-uz", mountpoint)


def our_mount(site):
    server = OurNfs().server(site)
    command = [ULPS, "mount", "--foreground", server.url()]
    return site.keep(
        "mount", lambda: mounted(server.process, site.scratch / "ulps", *command), client=True
    )


@contextmanager
def sftp_server(site):
    """Without ssh, so without encryption."""
    listen = f"TCP-LISTEN:{SFTP_PORT},bind={site.host},reuseaddr,nodelay,fork"
    with background("socat", listen, "EXEC:/usr/lib/openssh/sftp-server,nofork") as process:
        wait_until(lambda: listening(SFTP_PORT, site.host), "socat")
        yield process


def sshfs(site):
    server = site.keep("sftp", lambda: sftp_server(site))
    command = ["sshfs", "-f", "-o", f"directport={SFTP_PORT}", f"{site.host}:{site.export}"]
    return site.keep(
        "sshfs", lambda: mounted(server, site.scratch / "sshfs", *command), client=True
    )


@contextmanager
def perf_server(site, device):
    command = [*ulps_command(site), "perf", "--listen", f"{site.host}:0", "--device", device]
    with background(*command, stdout=subprocess.PIPE, bufsize=0) as process:
        address, _ready = next_line(process), next_line(process)
        yield Endpoint([process.pid], address)


def iperf3_server(site):
    """Return it once it listens, which it does anew for each client."""
    command = ["iperf3", "--server", "--forceflush", "--interval", 0, "--bind", site.host]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
    process = site.keep("iperf3", lambda: background(*command, **pipes))
    while "listening" not in next_line(process):
        pass
    return process
