"""The client's side of ONC RPC, whatever the transport: calls that outlive connections."""

import errno
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import outcome
import trio
from trio.lowlevel import Abort, checkpoint_if_cancelled, current_task, wait_task_rescheduled

from ..framing import protocol_error
from ..reconnecting import Link, Reconnector
from .codec import Message, XdrError
from .credentials import Credentials
from .messages import (
    ACCEPTED,
    CALL,
    CALL_HEADER,
    NO_AUTH,
    REPLY_HEADER,
    RPC_VERSION,
    A,
    Acceptance,
    AuthError,
    CallHeader,
    Denial,
    Procedure,
    R,
    VersionRange,
    auth_for,
)


class ProgramUnavailableError(OSError):
    """The server lacks the program, or has only `versions` of it."""

    def __init__(self, procedure: Procedure[Any, Any], versions: VersionRange | None) -> None:
        name = f"version {procedure.version} of RPC program {procedure.program}"
        super().__init__(errno.EPROTONOSUPPORT, f"the server does not offer {name}")
        self.versions = versions


class Call:
    """A call that awaits its reply."""

    __slots__ = ("_client", "_procedure", "message", "payload_size", "reply_size", "task", "xid")

    def __init__(
        self,
        client: "RpcClient",
        procedure: Procedure[Any, Any],
        xid: int,
        message: Message,
        payload_size: int,
    ) -> None:
        self._client = client
        self._procedure = procedure
        self.xid = xid
        self.message = message
        self.reply_size = procedure.reply_size
        self.payload_size = payload_size
        self.task: trio.lowlevel.Task | None = current_task()
        """None once nobody waits."""

    def complete(self, reply: memoryview, placed: memoryview | None = None) -> None:
        """Take the reply. Neither view is kept."""
        self._client.answers += 1
        if self.task is None:
            return
        try:
            (_, _, (status, body)), at = REPLY_HEADER.decode(reply)
            if status != ACCEPTED or body.outcome[0] != Acceptance.SUCCESS:
                self.fail(self._refusal(status, body))
                return
            results, _ = self._procedure.results.decode(reply, at, placed)
        except XdrError as error:
            self.fail(protocol_error(f"the server's reply is malformed: {error}"))
        else:
            self._wake(outcome.Value(results))

    def fail(self, error: OSError) -> None:
        self._wake(outcome.Error(error))

    def abandon(self, _: object = None) -> Abort:
        self.task = None
        del self._client.pending[self.xid]
        return Abort.SUCCEEDED

    def _wake(self, result: outcome.Outcome[object]) -> None:
        if self.task is not None:
            trio.lowlevel.reschedule(self.task, result)
            self.abandon()

    def _refusal(self, status: int, body: Any) -> OSError:
        if status != ACCEPTED:
            why, detail = body
            if why != Denial.AUTH_ERROR:
                return protocol_error("the server does not speak version 2 of ONC RPC")
            remedy = "check that it exports to this host with sec=sys"
            if detail == AuthError.TOO_WEAK:
                remedy += ", and with `insecure` unless this client runs as root"
            return OSError(errno.EACCES, f"the server refused our credentials; {remedy}")
        why, versions = body.outcome
        if why in (Acceptance.PROGRAM_UNAVAILABLE, Acceptance.PROGRAM_MISMATCH):
            return ProgramUnavailableError(self._procedure, versions)
        if why == Acceptance.PROCEDURE_UNAVAILABLE:
            return OSError(errno.EOPNOTSUPP, "the server does not offer this operation")
        if why == Acceptance.GARBAGE_ARGUMENTS:
            return OSError(errno.EINVAL, "the server could not decode the call")
        return OSError(errno.EREMOTEIO, "the server failed while it ran the call; see its log")


Connector: TypeAlias = Callable[[], Awaitable[Link[Call]]]


class RpcClient(Reconnector[Call]):
    def __init__(self, connect: Connector, server: str, timeout: float) -> None:
        super().__init__(connect, server, timeout)
        self._xid = secrets.randbits(32)

    async def call(
        self, procedure: Procedure[A, R], who: Credentials, arguments: A, payload_size: int = 0
    ) -> R:
        """`payload_size` is the most that the reply's payload may hold."""
        await checkpoint_if_cancelled()
        xid = self._xid = (self._xid + 1) & 0xFFFFFFFF
        program, version, number = procedure.program, procedure.version, procedure.number
        message = Message()
        try:
            header = CallHeader(
                xid, CALL, RPC_VERSION, program, version, number, auth_for(who), NO_AUTH
            )
            CALL_HEADER.encode(header, message)
            procedure.arguments.encode(arguments, message)
        except XdrError as error:
            raise OSError(errno.EINVAL, f"an argument is out of range: {error}") from None
        call = Call(self, procedure, xid, message, payload_size)
        self.submit(xid, call)
        results: R = await wait_task_rescheduled(call.abandon)
        return results


@asynccontextmanager
async def open_rpc_client(
    connect: Connector, server: str, timeout: float
) -> AsyncIterator[RpcClient]:
    client = RpcClient(connect, server, timeout)
    async with client.connected():
        yield client
