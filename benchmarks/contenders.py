"""Who is measured. NFS servers start when first needed and stay; targets and mounts are new."""

import subprocess
from contextlib import contextmanager

from tests.support.commands import PATIENCE, ULPS, Server, background, run, wait_until
from tests.support.ganesha import ganesha, listening
from tests.support.targets import Target
from tests.support.tgt import tgt

SFTP_PORT = 2222


def our_nfs(route, stage):
    """Like every server's contender, returns a label and the export's URL."""
    server = stage.keep("ulps serve", lambda: Server(stage.export, "--no-root-squash"))
    return "ulps", server.url(route)


def ganesha_nfs(stage):
    stage.keep("ganesha", lambda: ganesha(stage.export, stage.scratch))
    return "NFS-Ganesha", f"nfs://127.0.0.1{stage.export}"


@contextmanager
def exported(server, stage, path):
    """Like every contender for a pattern, yields a label and the parts of the URL of `path`."""
    label, url = server(stage)
    yield label, [url, path.name]


@contextmanager
def our_target(transport, stage, path):
    with Target(path) as target:
        yield "ulps", [target.url(transport)]


@contextmanager
def labelled(label, contender, stage, path):
    with contender(stage, path) as (_, place):
        yield label, place


@contextmanager
def tuned_tgt(stage, path):
    with tgt(path, stage.scratch) as peer:
        yield "tgt", [peer.url]


@contextmanager
def mounted(mountpoint, *command):
    with background(*command, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: process.poll() is not None or mountpoint.is_mount(), "the mount")
        assert process.poll() is None, f"{command[0]} could not mount"
        try:
            yield process
        finally:
            run("fusermount3", "-uz", mountpoint)
            process.wait(PATIENCE)


def ulps_mount(url, mountpoint):
    return mounted(mountpoint, ULPS, "mount", url, mountpoint, "--foreground")


@contextmanager
def our_mount(route, stage):
    """Like every mount's contender, yields a label while the export is mounted."""
    label, url = our_nfs(route, stage)
    with ulps_mount(url, stage.mountpoint):
        yield label


@contextmanager
def sshfs(stage):
    """Without ssh, so without encryption."""
    listen = f"TCP-LISTEN:{SFTP_PORT},bind=127.0.0.1,reuseaddr,nodelay,fork"
    serve = "EXEC:/usr/lib/openssh/sftp-server,nofork"
    stage.keep("sftp", lambda: background("socat", listen, serve))
    wait_until(lambda: listening(SFTP_PORT), "socat")
    command = ["sshfs", "-f", "-o", f"directport={SFTP_PORT}", f"127.0.0.1:{stage.export}"]
    with mounted(stage.mountpoint, *command, stage.mountpoint):
        yield "sshfs"
