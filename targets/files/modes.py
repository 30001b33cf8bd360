"""Lets a server that is not root open its own files whatever their mode."""

import os
import stat
import threading

from .. import linux


class ModeGuard:
    """Widens a mode for the length of an `open`, in a way that no client sees."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        """Held while a mode is widened. Hold it to change one."""
        self._steps = 0  # Odd while a mode is widened.

    def reopen(self, descriptor: int, flags: int) -> int:
        path = linux.path_of(descriptor)
        try:
            return os.open(path, flags)
        except PermissionError:
            if os.fstat(descriptor).st_uid != os.geteuid():
                raise
        with self.lock:
            mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
            self._steps += 1
            try:
                os.chmod(path, mode | (stat.S_IWUSR if flags & os.O_WRONLY else stat.S_IRUSR))
                try:
                    return os.open(path, flags)
                finally:
                    os.chmod(path, mode)
            finally:
                self._steps += 1

    def status(self, descriptor: int) -> os.stat_result:
        steps = self._steps
        status = os.fstat(descriptor)
        if steps & 1 or steps != self._steps:
            with self.lock:
                return os.fstat(descriptor)
        return status

    def status_at(self, directory: int, path: bytes) -> os.stat_result:
        steps = self._steps
        status = os.lstat(path, dir_fd=directory)
        if steps & 1 or steps != self._steps:
            with self.lock:
                return os.lstat(path, dir_fd=directory)
        return status
