"""Faults in an NFS server: replies are met as RPC, and storage errors in front of the tree."""

import errno
import os
from functools import partial
from typing import Any, cast

from ulps.nfs.export import FileTree
from ulps.nfs.server import NfsServer
from ulps.nfs.v3 import wire as v3
from ulps.nfs.v4.server.compound import HANDLERS
from ulps.nfs.v4.server.program import COMPOUND
from ulps.nfs.v4.wire import operations as v4
from ulps.nfs.v4.wire.compound import CALL_HEAD
from ulps.rpc.codec import WORD, Message, XdrError
from ulps.rpc.messages import CALL_HEADER
from ulps.rpc.service import Answerer, Request

from .schedule import Injector, Schedule
from .syntax import Kind, Operation

_MOST_EXAMINED = 64
"""Operations of a compound, which nobody has checked yet."""
_ERRNOS = {Kind.MEDIUM_ERROR: errno.EIO, Kind.NO_SPACE: errno.ENOSPC}
_OF_PROCEDURE = {
    v3.READ.number: Operation.READ,
    v3.WRITE.number: Operation.WRITE,
    v3.COMMIT.number: Operation.FLUSH,
}
_OF_V4_OPERATION = {
    v4.READ.number: Operation.READ,
    v4.WRITE.number: Operation.WRITE,
    v4.ALLOCATE.number: Operation.WRITE,
    v4.DEALLOCATE.number: Operation.WRITE,
    v4.COPY.number: Operation.WRITE,
    v4.COMMIT.number: Operation.FLUSH,
}
_OF_METHOD = {
    "read": Operation.READ,
    "write": Operation.WRITE,
    "allocate": Operation.WRITE,
    "deallocate": Operation.WRITE,
    "copy": Operation.WRITE,
    "commit": Operation.FLUSH,
}


def nfs_injector(server: NfsServer) -> Injector:
    def install(schedule: Schedule | None) -> None:
        if schedule is None:
            server.intercept(None, None)
        else:
            server.intercept(partial(_answer, schedule), partial(_failing, schedule))

    return Injector("NFS", install)


async def _answer(schedule: Schedule, answer: Answerer, request: Request, host: str) -> Message:
    return await schedule.carry_out(_operation_of(request.message), partial(answer, request, host))


def _operation_of(message: memoryview) -> Operation:
    try:
        call, at = CALL_HEADER.decode(message)
        if (call.program, call.version) == (v3.PROGRAM, v3.VERSION):
            return _OF_PROCEDURE.get(call.procedure, Operation.OTHER)
        if call[3:6] == (COMPOUND.program, COMPOUND.version, COMPOUND.number):
            return _operation_of_compound(message, at)
    except XdrError:
        pass  # The server refuses it in its usual way.
    return Operation.OTHER


def _operation_of_compound(message: memoryview, at: int) -> Operation:
    (_, _, length), at = CALL_HEAD.decode(message, at)
    for _ in range(min(length, _MOST_EXAMINED)):
        number, at = WORD.decode(message, at)
        if number in _OF_V4_OPERATION:
            return _OF_V4_OPERATION[number]
        if number == v4.SEQUENCE.number:
            _, at = v4.SEQUENCE.arguments.decode(message, at)
        elif number in HANDLERS:
            _, at = HANDLERS[number][0].arguments.decode(message, at)
        else:
            break
    return Operation.OTHER


class _FailingTree:
    """Fails a call before the tree sees it, so the tree's write verifier has no cause to change."""

    def __init__(self, schedule: Schedule, tree: FileTree) -> None:
        self._schedule, self._tree = schedule, tree

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._tree, name)
        return partial(self._call, _OF_METHOD[name], member) if name in _OF_METHOD else member

    async def _call(self, operation: Operation, method: Any, *arguments: Any, **keys: Any) -> Any:
        if kind := self._schedule.storage_error(operation):
            raise OSError(_ERRNOS[kind], os.strerror(_ERRNOS[kind]))
        return await method(*arguments, **keys)


def _failing(schedule: Schedule, tree: FileTree) -> FileTree:
    return cast(FileTree, _FailingTree(schedule, tree))
