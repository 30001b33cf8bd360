"""The NFS server: record marking, RPC, RPC-over-RDMA, MOUNT, version 3, and compounds."""

import itertools
import random
from contextlib import asynccontextmanager
from functools import partial

import construct

from tests.fuzz.conversing import play_to_server
from tests.fuzz.inputs import RAW, Message, Scenario, messages_of
from tests.fuzz.nfs import BELOW_THE_ROOT, NFS, recordings, token
from ulps.nfs.v3 import mount_wire, wire
from ulps.nfs.v4.wire import compound, sessions, state
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.basics import ANONYMOUS, CURRENT, Owner, Packed, StateId
from ulps.rpc import messages as rpc
from ulps.rpc import xdr
from ulps.rpc.credentials import NOBODY

_TERMS = sessions.Channel(0, 1 << 20, 1 << 20, 4096, 32, 4, [])
_SESSION = (1).to_bytes(16)
"""The first that a server makes in the sandbox."""


def _call(xid, program, version, number):
    credentials = rpc.auth_for(NOBODY), rpc.NO_AUTH
    return rpc.CALL_HEADER.to_bytes((xid, rpc.CALL, 2, program, version, number, *credentials))


def _step(operation, arguments=None):
    return operation.number.to_bytes(4) + operation.arguments.to_bytes(arguments)


def _compound(length, steps, minor=2):
    head = compound.CALL_HEAD.to_bytes((b"", minor, length))
    return _call(1, compound.PROGRAM, compound.VERSION, 1) + head + steps


def _steps(*steps):
    return Message(bytes([len(steps)]) + b"".join(steps))


_OPENING = messages_of(
    _compound(1, _step(ops.EXCHANGE_ID, (bytes(8), b"client", 0, (0, None), []))),
    _compound(1, _step(ops.CREATE_SESSION, (1, 1, 0, _TERMS, _TERMS, 0, []))),
)
_RECLAIMED = _steps(_step(ops.RECLAIM_COMPLETE, False))


@asynccontextmanager
async def _open_session(options):
    """A message is a count of operations, and those that follow a good SEQUENCE."""
    numbers = itertools.count(1 - len(_OPENING))

    def prepare(message):
        if (number := next(numbers)) < 1:
            return message
        body = substitute(message).body or b"\0"
        sequence = _step(ops.SEQUENCE, (_SESSION, number, 0, 0, bool(options & 4)))
        return Message(_compound(body[0] + 1, sequence + body[1:], 1 if options & 2 else 2))

    async with NFS.open_server(options) as server:
        substitute, server.prepare = server.prepare, prepare
        yield server


async def play_in_session(options, messages):
    protocol = NFS._replace(open_server=_open_session)
    await play_to_server(protocol, options & ~1, [*_OPENING, _RECLAIMED, *messages])


def _example(declared, generator):
    """A value of any XDR type, in which names and handles are likely to exist."""
    example, choose = partial(_example, generator=generator), generator.choice
    match declared:
        case construct.FormatField():
            return choose([0, 1, 2, 4096 % 256**declared.length])
        case xdr.Enumeration():
            return choose(list(declared.members.values()))
        case xdr.FixedOpaque():
            return bytes(declared.size)
        case xdr.Opaque(limit=64 | 128):
            return token(choose([0, 1]))
        case xdr.Opaque():
            return choose([b"file", b"link", b"new", b"/"])[: declared.limit]
        case xdr.Array() | xdr.Chain():
            return [example(declared.item)][: declared.limit]
        case xdr.Maybe():
            return choose([None, example(declared.item)])
        case xdr.Record() if declared.kind is StateId:
            return choose([ANONYMOUS, CURRENT, CURRENT])
        case xdr.Record():
            return declared.kind(*map(example, declared.fields.values()))
        case xdr.Converted():
            return declared.combine(*map(example, declared.parts))
        case xdr.Union():
            tag = choose(list(declared.arms))
            return tag, example(declared.arms[tag])
    return None


def _examples(codec, generator):
    return [codec.to_bytes(_example(codec.declaration, generator)) for _ in range(3)]


def _connection_seeds():
    for options, recording in recordings().items():
        yield options & 1, recording.to_server
    generator = random.Random(0)
    lookup = _call(0, 100003, 3, 3) + wire.LOOKUP.arguments.to_bytes((token(0), b"file"))
    for procedure in [*vars(mount_wire).values(), *vars(wire).values()]:
        if isinstance(procedure, rpc.Procedure):
            numbers = procedure.program, procedure.version, procedure.number
            examples = enumerate(_examples(procedure.arguments, generator), 1)
            yield 0, messages_of(lookup, *(_call(xid, *numbers) + rest for xid, rest in examples))
    fragments = (20).to_bytes(4) + lookup[:20], NFS.mend(lookup[20:])
    yield 0, [Message(fragment, RAW) for fragment in fragments]


def _session_seeds():
    generator = random.Random(0)
    root, at_root = _step(ops.PUTROOTFH), []
    opening = state.OpenArguments(0, state.BOTH, 0, Owner(0, b"o"), None, (0, b"file"))
    file = root, _step(ops.OPEN, opening), _step(ops.SAVEFH)
    for operation in compound.OPERATIONS.values():
        first, *others = (
            operation.number.to_bytes(4) + example
            for example in _examples(operation.arguments, generator)
        )
        at_root.append(_steps(root, first))
        yield 0, [at_root[-1], *(_steps(*file, other) for other in others)]
    everything = (1 << 83) - 1 - (1 << 48) - (1 << 54)  # less the two that are only written
    listing = _step(ops.READDIR, (0, bytes(8), 4096, 4096, everything))
    size = _step(ops.VERIFY, Packed(1 << 4, bytes(8)))
    yield 2, [_steps(root, _step(ops.GETATTR, everything), listing), _steps(*file, size)]
    below = _steps(root, _step(ops.LOOKUP, b"file"), listing, _step(ops.LOOKUPP), listing)
    yield BELOW_THE_ROOT, [below, *at_root[:25]]
    copy = _step(ops.COPY, (ANONYMOUS, ANONYMOUS, 0, 1, 4, True, True, []))
    other = root, _step(ops.OPEN, opening._replace(create=(0, Packed(0, b"")), claim=(0, b"new")))
    yield 0, [_steps(*file, *other, copy, _step(ops.SEEK, (ANONYMOUS, 0, 1)))]
    for options in (4, 12, 20, 28):
        calls = map(_after_sequence, recordings()[options].to_server[3:])
        yield 0, [call for call in calls if call]


def _after_sequence(message):
    call = memoryview(message.body)
    head, at = compound.CALL_HEAD.decode(call, rpc.CALL_HEADER.decode(call)[1])
    if int.from_bytes(call[at : at + 4]) != ops.SEQUENCE.number:
        return None
    _, at = ops.SEQUENCE.arguments.decode(call, at + 4)
    return Message(bytes([head.length - 1]) + call[at:])


SCENARIOS = [
    Scenario(partial(play_to_server, NFS), _connection_seeds),
    Scenario(play_in_session, _session_seeds),
]
