"""A client that sends exactly the compounds that a test spells out.

A step is an operation with its arguments, `(ops.LOOKUP, b"name")`, or alone, `ops.GETFH`.
"""

import itertools
from contextlib import asynccontextmanager
from functools import partial

import trio.testing

from ulps.nfs.errors import Status
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire import sessions, state
from ulps.nfs.v4.wire.basics import Owner, Packed
from ulps.nfs.v4.wire.compound import Call, Operation, compound_of
from ulps.rpc.client import open_rpc_client
from ulps.rpc.credentials import Credentials
from ulps.rpc.tcp import connect_over_tcp

ME = Credentials.of_this_process()
TERMS = sessions.Channel(0, 2 << 20, 2 << 20, 4096, 32, 8, [])
NO_ATTRIBUTES = Packed(0, b"")
_names = (b"client %d" % number for number in itertools.count())


def results_of(reply):
    return [results for _, (_, results) in reply.results]


class Speaker:
    def __init__(self, rpc, name=None):
        self.rpc, self.name = rpc, name or next(_names)
        self.client_id = self.session = self.terms = None
        self._sequences = {}

    async def send(self, *steps, who=ME, minor=2, tag=b""):
        """Send the steps as they are, and return the whole `Reply`."""
        steps = [(step, None) if isinstance(step, Operation) else step for step in steps]
        procedure = compound_of(*dict.fromkeys(operation for operation, _ in steps))
        call = Call(tag, minor, [(operation.number, value) for operation, value in steps])
        return await self.rpc.call(procedure, who, call)

    async def alone(self, step, **options):
        """The results of an operation that needs no session, and must succeed."""
        reply = await self.send(step, **options)
        assert reply.status == Status.OK, Status(reply.status)
        return results_of(reply)[0]

    def introduction(self, verifier=bytes(8), flags=0):
        return ops.EXCHANGE_ID, (verifier, self.name, flags, (sessions.Protection.NONE, None), [])

    def creation(self, sequence, terms=TERMS, flags=0):
        return ops.CREATE_SESSION, (self.client_id, sequence, flags, terms, TERMS, 0, [])

    async def begin(self, *, terms=TERMS, verifier=bytes(8), reclaiming=False):
        """Get a client ID and a session, and unless `reclaiming`, send RECLAIM_COMPLETE."""
        known = await self.alone(self.introduction(verifier))
        self.client_id = known.client_id
        made = await self.alone(self.creation(known.sequence, terms))
        self.session, self.terms, self._sequences = made.session, made.fore, {}
        if not reclaiming:
            await self.ok((ops.RECLAIM_COMPLETE, False))
        return self

    def sequence(self, slot=0, cache=False):
        """The next SEQUENCE of `slot`."""
        number = self._sequences[slot] = self._sequences.get(slot, 0) + 1
        return ops.SEQUENCE, sessions.SequenceArguments(self.session, number, slot, slot, cache)

    async def reply(self, *steps, slot=0, cache=False, **options):
        """`send`, after a SEQUENCE."""
        return await self.send(self.sequence(slot, cache), *steps, **options)

    async def status(self, *steps, **options):
        return Status((await self.reply(*steps, **options)).status)

    async def each(self, *steps, **options):
        """The results of each step. All must succeed."""
        reply = await self.reply(*steps, **options)
        assert reply.status == Status.OK, (Status(reply.status), len(reply.results))
        return results_of(reply)[1:]

    async def ok(self, *steps, **options):
        """The results of the last step. All must succeed."""
        return (await self.each(*steps, **options))[-1]

    async def handle(self, *names):
        return await self.ok(*walk(*names), ops.GETFH)

    async def open(self, name, *shares, who=ME, **options):
        """Open a file in the root, and return the step that goes to it and its state ID."""
        step = opening(name, *shares, **options)
        _, opened, handle = await self.each(ops.PUTROOTFH, step, ops.GETFH, who=who)
        return (ops.PUTFH, handle), opened.state

    async def when_not(self, status, *steps):
        """Repeat the steps for as long as they draw `status`, and return what they draw then."""
        while (latest := await self.status(*steps)) == status:
            pass
        return latest


def walk(*names):
    return [ops.PUTROOTFH, *((ops.LOOKUP, name) for name in names)]


def opening(name, access=state.BOTH, deny=0, *, owner=b"owner", create=None):
    """`name` may be a whole claim instead."""
    claim = (state.Claim.NAME, name) if isinstance(name, bytes) else name
    return ops.OPEN, state.OpenArguments(0, access, deny, Owner(0, owner), create, claim)


def locking(opened, offset=0, length=10, kind=state.LockType.WRITE, *, owner=b"o", reclaim=False):
    locker = state.NewLocker(0, opened, 0, Owner(0, owner))
    return ops.LOCK, state.LockArguments(kind, reclaim, offset, length, (True, locker))


async def wait(mock_clock, seconds, *renewing):
    """Move the clock on, while the speakers in `renewing` keep their leases."""
    for _ in range(seconds):
        for speaker in renewing:
            await speaker.each()
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(1)
        await trio.testing.wait_all_tasks_blocked()


@asynccontextmanager
async def connect(address, name=None):
    """A `Speaker` with no session yet, over TCP to HOST:PORT."""
    host, _, port = address.rpartition(":")
    async with open_rpc_client(partial(connect_over_tcp, host, int(port)), address, 30) as rpc:
        yield Speaker(rpc, name)
