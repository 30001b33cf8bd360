"""The client's side of ONC RPC, whatever the transport: calls that outlive connections."""

import errno
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import outcome
import trio
from trio.lowlevel import Abort, checkpoint_if_cancelled, current_task, wait_task_rescheduled

from rdma.nurseries import open_background_nursery

from ..framing import protocol_error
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

log = logging.getLogger(__name__)

FIRST_RETRY_DELAY = 0.02
MAX_RETRY_DELAY = 2.0
CONNECT_TIMEOUT = 20.0
STALL_TIMEOUT = 60.0
"""Seconds of silence after which a connection is presumed dead and made anew."""
WATCH_INTERVAL = 1.0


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


class Link(ABC):
    """One connection to a server."""

    @abstractmethod
    def submit(self, call: Call) -> None: ...

    @abstractmethod
    async def run(self) -> None:
        """Carry calls until the connection ends. An `OSError` tells why it did."""

    @abstractmethod
    def close(self) -> None:
        """Make `run` end."""


Connector: TypeAlias = Callable[[], Awaitable[Link]]


class RpcClient:
    """Reconnects when a call needs it, and sends the unanswered calls again, in order."""

    def __init__(self, connect: Connector, server: str, timeout: float) -> None:
        self._connect = connect
        self._server = server
        self._timeout = timeout
        self._link: Link | None = None
        self._xid = secrets.randbits(32)
        self._sleepers = trio.lowlevel.ParkingLot()
        self._last_failure: OSError | None = None
        self._closed = False
        self.pending: dict[int, Call] = {}
        self.answers = 0

    async def call(
        self, procedure: Procedure[A, R], who: Credentials, arguments: A, payload_size: int = 0
    ) -> R:
        """`payload_size` is the most that the reply's payload may hold."""
        await checkpoint_if_cancelled()
        if self._closed:
            raise self._closed_error()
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
        if not self.pending and self._sleepers:
            self._sleepers.unpark_all()
        call = self.pending[xid] = Call(self, procedure, xid, message, payload_size)
        if self._link is not None:
            self._link.submit(call)
        results: R = await wait_task_rescheduled(call.abandon)
        return results

    async def _open_link(self) -> Link:
        limit = min(self._timeout, CONNECT_TIMEOUT)
        with trio.move_on_after(limit):
            return await self._connect()
        raise OSError(
            errno.ETIMEDOUT,
            f"{self._server} did not answer within {limit:g} s; check the address and any firewall",
        )

    async def _wait_for_work(self) -> None:
        while not self.pending:
            await self._sleepers.park()

    async def _stay_connected(self, link: Link | None) -> None:
        delay = 0.0
        while True:
            answers = self.answers
            try:
                await self._use(link or await self._open_link())
            except OSError as error:
                self._last_failure = error
            link = None
            if self.answers != answers:
                delay = 0.0
            if self.pending and not delay:
                log.info("lost the connection to %s; reconnecting", self._server)
            await trio.sleep(delay)
            delay = min(max(2 * delay, FIRST_RETRY_DELAY), MAX_RETRY_DELAY)
            await self._wait_for_work()

    async def _use(self, link: Link) -> None:
        self._link, self._last_failure = link, None
        try:
            for call in list(self.pending.values()):
                link.submit(call)
            await link.run()
        finally:
            self._link = None
            link.close()

    async def _watch_for_silence(self) -> None:
        """Counts answers now and then, so that a call needs no timer of its own."""
        interval = min(self._timeout / 4, WATCH_INTERVAL)
        while True:
            await self._wait_for_work()
            answers, silence, stalled = self.answers, 0.0, 0.0
            while self.pending and self.answers == answers:
                if silence >= self._timeout:
                    self._fail_all(self._timeout_error)
                    stalled = STALL_TIMEOUT
                if stalled >= STALL_TIMEOUT and self._link is not None:
                    log.info("%s is silent; dropping the connection", self._server)
                    self._link.close()
                    stalled = 0.0
                if self.pending:
                    await trio.sleep(interval)
                    silence, stalled = silence + interval, stalled + interval

    def _fail_all(self, make_error: Callable[[], OSError]) -> None:
        for call in list(self.pending.values()):
            call.fail(make_error())

    def _timeout_error(self) -> OSError:
        cause = f" ({self._last_failure.strerror})" if self._last_failure else ""
        return OSError(
            errno.ETIMEDOUT,
            f"{self._server} has not answered for {self._timeout:g} s{cause}; "
            "check the server, or raise `timeout`",
        )

    def _closed_error(self) -> OSError:
        return OSError(errno.ENOTCONN, f"the connection to {self._server} is closed")


@asynccontextmanager
async def open_rpc_client(
    connect: Connector, server: str, timeout: float
) -> AsyncIterator[RpcClient]:
    """The first connection is tried once, so that a wrong address fails at once."""
    client = RpcClient(connect, server, timeout)
    link = await client._open_link()
    try:
        async with open_background_nursery() as nursery:
            nursery.start_soon(client._stay_connected, link)
            nursery.start_soon(client._watch_for_silence)
            yield client
    finally:
        client._closed = True
        client._fail_all(client._closed_error)
