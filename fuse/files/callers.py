"""Who is asking, and what the server lets them do."""

import os

import pyfuse3

from ulps.nfs.model import FileType, Permission
from ulps.rpc.credentials import Credentials

from ..interrupts import status_field

_FOR_EXECUTION = 0x20  # the kernel's __FMODE_EXEC, among the flags of an open by execve


def caller(context: pyfuse3.RequestContext) -> Credentials:
    # FUSE leaves the groups out. A thread that we cannot see gets none.
    groups = status_field(context.pid, b"Groups").split()
    return Credentials(context.uid, context.gid, tuple(map(int, groups)))


def opens_for_writing(flags: int) -> bool:
    return flags & os.O_ACCMODE != os.O_RDONLY


def needed_to_open(flags: int) -> Permission:
    if flags & _FOR_EXECUTION:
        return Permission.EXECUTE
    needed = Permission(0)
    if flags & os.O_ACCMODE != os.O_WRONLY:
        needed |= Permission.READ
    if opens_for_writing(flags) or flags & os.O_TRUNC:
        needed |= Permission.MODIFY
    return needed


def needed_for_access(mode: int, kind: FileType) -> Permission:
    """For the `mode` of access(2)."""
    meanings = {
        os.R_OK: Permission.READ,
        os.W_OK: Permission.MODIFY,
        os.X_OK: Permission.LOOKUP if kind is FileType.DIRECTORY else Permission.EXECUTE,
    }
    return Permission(sum(meaning for bit, meaning in meanings.items() if mode & bit))
