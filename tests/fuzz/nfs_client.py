"""The NFS client: replies in versions 3 and 4, over TCP and RPC-over-RDMA."""

from functools import partial

from tests.fuzz.conversing import play_to_client
from tests.fuzz.inputs import Message, Scenario
from tests.fuzz.nfs import NFS, recordings
from ulps.nfs.errors import Status
from ulps.rpc import messages as rpc
from ulps.rpc import rdma_wire

_REFUSALS = (
    (rpc.DENIED, (rpc.Denial.AUTH_ERROR, rpc.AuthError.TOO_WEAK)),
    (rpc.ACCEPTED, (rpc.NO_AUTH, (rpc.Acceptance.PROGRAM_MISMATCH, (3, 3)))),
    (rpc.ACCEPTED, (rpc.NO_AUTH, (rpc.Acceptance.PROGRAM_UNAVAILABLE, None))),
)
_SETBACKS = ("JUKEBOX", "BADSESSION", "SEQ_MISORDERED", "STALE_CLIENTID", "GRACE", "EXPIRED")


def _replacing(messages, index, body):
    return [*messages[:index], messages[index]._replace(body=body), *messages[index + 1 :]]


def _through_rpcbind(v3):
    """The server has no MOUNT on this port, and each new connection counts from a new XID."""
    null, exports, root, unmounted, *rest = (message.body[4:] for message in v3)
    refusal = rpc.REPLY_HEADER.to_bytes((0, rpc.REPLY, _REFUSALS[2]))[4:]
    port = null + (635).to_bytes(4)
    numbered = [(0, null), (1, refusal), (1, port), (2, exports), (3, root), (4, unmounted)]
    first = int.from_bytes(v3[0].body[:4])
    return [
        Message((first + number).to_bytes(4) + body)
        for number, body in [*numbered, *enumerate(rest, 2)]
    ]


def _restarts(v4):
    """At each call in turn, the session is gone and the server takes the client back."""
    status = Status.BADSESSION.to_bytes(4)
    failure = status + bytes(4) + (1).to_bytes(4) + (53).to_bytes(4) + status
    bodies, first = [message.body[4:] for message in v4], int.from_bytes(v4[0].body[:4])
    for at in range(5, len(v4) - 3, 2):
        replies = [*bodies[:at], bodies[at][:20] + failure, *bodies[:2], *bodies[4:]]
        yield [Message(xid.to_bytes(4) + body) for xid, body in enumerate(replies, first)]


def _seeds():
    """Recordings, and the same with refusals that our server had no cause for."""
    for options, recording in recordings().items():
        yield options, recording.to_client
    v3, over_rdma, v4 = (recordings()[options].to_client for options in (0, 1, 28))
    for body in _REFUSALS:
        xid = int.from_bytes(v3[1].body[:4])
        yield 0, _replacing(v3, 1, rpc.REPLY_HEADER.to_bytes((xid, rpc.REPLY, body)))
    yield 0, _through_rpcbind(v3)
    yield from ((28, messages) for messages in _restarts(v4))
    error = over_rdma[3].body[:12] + rdma_wire.Kind.ERROR.to_bytes(4) + (2).to_bytes(4)
    yield 1, _replacing(over_rdma, 3, error)
    for index, name in enumerate(_SETBACKS, len(v4) - 8):
        status = Status[name].to_bytes(4)
        failure = status + bytes(4) + (1).to_bytes(4) + (53).to_bytes(4) + status
        yield 28, _replacing(v4, index, v4[index].body[:24] + failure)


SCENARIOS = [Scenario(partial(play_to_client, NFS), _seeds)]
