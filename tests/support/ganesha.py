"""NFS-Ganesha, with its rpcbind, on the usual ports of a private network."""

import signal
import socket
from contextlib import contextmanager

from tests.support.commands import background, end, run, wait_until
from tests.support.namespaces import enter_private_mounts, ip, mount

PROGRAMS = ["ganesha.nfsd", "rpcbind", "rpcinfo", "nsenter", "ip"]
# It ignores a plain IPv4 Bind_addr.
CONFIGURATION = """
NFS_CORE_PARAM {{
    Bind_addr = ::ffff:{host}; Protocols = 3, 4;
    Enable_NLM = false; Enable_RQUOTA = false; Enable_UDP = false;
}}
NFSV4 {{ Graceless = true; RecoveryRoot = "/run/ganesha"; }}
NFS_KRB5 {{ Active_krb5 = false; }}
EXPORT {{
    Export_Id = 1; Path = "{directory}"; Pseudo = /export; Access_Type = RW;
    Squash = No_Root_Squash; SecType = sys; Transports = TCP; FSAL {{ Name = VFS; }}
}}
"""


def listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def use_private_run_directory():
    enter_private_mounts()
    mount("tmpfs", "/run", "tmpfs")


@contextmanager
def ganesha(directory, scratch, host="127.0.0.1"):
    """Serve `directory` under its own path, and yield the process. Call it in `private_network`."""
    # It resolves its address with AI_ADDRCONFIG, which overlooks the usual loopback addresses.
    ip("addr", "replace", "127.0.0.2/8", "dev", "lo")
    ip("addr", "replace", "fd00::2/128", "dev", "lo")
    configuration = scratch / "ganesha.conf"
    configuration.write_text(CONFIGURATION.format(directory=directory, host=host))
    log = scratch / "ganesha.log"
    log.touch()
    with background("rpcbind", "-f", preexec_fn=use_private_run_directory) as rpcbind:
        wait_until(lambda: listening(111), "rpcbind")
        command = ["ganesha.nfsd", "-F", "-f", configuration, "-L", log, "-p", "/run/ganesha.pid"]
        with background("nsenter", "--mount", "--target", rpcbind.pid, *command) as server:
            try:
                wait_until(
                    lambda: server.poll() is not None or "SERVER INITIALIZED" in log.read_text(),
                    "NFS-Ganesha",
                )
                assert server.poll() is None, log.read_text()
                run("rpcinfo", "-t", host, "mountd", 3)
                yield server
            finally:
                end(server, signal.SIGKILL)  # a polite shutdown takes seconds
