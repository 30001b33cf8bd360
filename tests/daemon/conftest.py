import signal
import socket
import uuid
from contextlib import ExitStack

import pytest

from tests.support.commands import PATIENCE, ULPS, ServerProcess
from tests.support.transports import TRANSPORTS, address_of, disk_url, nfs_url


class Daemon(ServerProcess):
    """`ulps daemon`, with the test as its service manager."""

    def __init__(self, path, manager, env):
        name = f"ulps-test-{uuid.uuid4()}"
        manager.bind(f"\0{name}")
        manager.settimeout(PATIENCE)
        super().__init__([], env={"NOTIFY_SOCKET": f"@{name}", **env})
        self.path, self._manager = path, manager

    def command_line(self):
        return [ULPS, "-v", "daemon", "--config", self.path]

    def configure(self, tables, *, iscsi='listen = "127.0.0.1:0"', nfs='listen = "127.0.0.1:0"'):
        iscsi, nfs = (
            table if "device =" in table else f"{table}\ndevice = {TRANSPORTS}"
            for table in (iscsi, nfs)
        )
        head = f'version = 1\nstate_dir = "{self.state_dir}"\n[nfs]\n{nfs}\n[iscsi]\n{iscsi}\n'
        self.path.write_text(head + tables)

    def notification(self):
        lines = self._manager.recv(4096).decode().splitlines()
        return dict(line.split("=", 1) for line in lines)

    def reload(self, tables, **listeners):
        """Return the status that the daemon then reports."""
        self.configure(tables, **listeners)
        self.process.send_signal(signal.SIGHUP)
        assert self.notification().keys() == {"RELOADING", "MONOTONIC_USEC"}
        done = self.notification()
        assert done["READY"] == "1"
        return done["STATUS"]

    def disk(self, transport, name, lun=0):
        return disk_url(transport, self.address, name, lun)

    def export(self, transport, path):
        return nfs_url(transport, address_of(self.urls[-1]), path)


@pytest.fixture
def start_daemon(tmp_path):
    with ExitStack() as resources:

        def start(tables, env=(), **listeners):
            manager = resources.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            daemon = Daemon(tmp_path / "ulps.toml", manager, dict(env))
            daemon.configure(tables, **listeners)
            resources.enter_context(daemon)
            assert daemon.notification() == {"READY": "1"}
            return daemon

        yield start
