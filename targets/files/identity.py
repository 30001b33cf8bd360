"""Whose rights an operation has. The kernel does the checking, so ACLs and quotas hold."""

import errno
import os
from contextlib import AbstractContextManager, nullcontext

from ulps.rpc.credentials import NOBODY, Credentials

from .. import linux

_UNCHANGED = nullcontext()


class Identities:
    """Root acts as each caller. Any other server acts as itself, whoever calls."""

    def __init__(self) -> None:
        self.own = Credentials.of_this_process()
        self.capabilities = linux.thread_capabilities()
        self.no_capabilities = linux.without_effective(self.capabilities)
        self._impersonates = self.own.uid == 0 and not _is_only_user()
        if self._impersonates:
            self._check_impersonation()

    def _check_impersonation(self) -> None:
        try:
            with _Impersonation(self, NOBODY):
                pass
        except OSError as error:
            # Carrying on would give every client the rights of root.
            raise PermissionError(
                errno.EPERM,
                f"root cannot act as other users here ({error.strerror}); "
                "grant CAP_SETUID and CAP_SETGID, or serve as an ordinary user",
            ) from None

    def uid_of(self, who: Credentials) -> int:
        return who.uid if self._impersonates else self.own.uid

    def acting_as(self, who: Credentials) -> AbstractContextManager[None]:
        """The block must not await, start a thread or nest."""
        if not self._impersonates or (who.uid == 0 and who.gid == self.own.gid):
            return _UNCHANGED
        return _Impersonation(self, who)

    def permitted(self, who: Credentials, descriptor: int, *modes: int) -> list[int]:
        """Those of `modes`, masks like `os.R_OK`, that `who` has."""
        with self.acting_as(who):
            return [mode for mode in modes if _has_access(descriptor, mode)]

    def require(self, who: Credentials, descriptor: int, mode: int) -> None:
        with self.acting_as(who):
            linux.check_access(descriptor, mode)


def _is_only_user() -> bool:
    """True in a user namespace that maps one user, where root is an ordinary user in disguise."""
    try:
        with open("/proc/self/uid_map") as ranges:
            return sum(int(line.split()[2]) for line in ranges) == 1
    except FileNotFoundError:
        return False


def _has_access(descriptor: int, mode: int) -> bool:
    try:
        linux.check_access(descriptor, mode)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return False
        raise
    return True


class _Impersonation(AbstractContextManager[None]):
    __slots__ = ("_server", "_who")

    def __init__(self, server: Identities, who: Credentials) -> None:
        self._server, self._who = server, who

    def __enter__(self) -> None:
        try:
            linux.set_thread_identity(*self._who)
            if self._who.uid != 0:
                # Otherwise CAP_SYS_RESOURCE would override quotas and reserved blocks.
                linux.set_thread_capabilities(self._server.no_capabilities)
        except OSError as error:
            self.__exit__()
            raise PermissionError(
                errno.EACCES, error.strerror or os.strerror(errno.EACCES)
            ) from None

    def __exit__(self, *_: object) -> None:
        linux.set_thread_capabilities(self._server.capabilities)
        linux.set_thread_identity(*self._server.own)
