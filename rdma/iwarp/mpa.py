"""MPA's request and reply, and what they settle (RFC 5044, section 7.1; RFC 6581)."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from construct import BitsInteger, Bytes, Flag, Int8ub, Int16ub, Padding

from ..layout import Layout
from .options import Options
from .terminate import Cause

REQUEST_KEY = b"MPA ID Req Frame"
REPLY_KEY = b"MPA ID Rep Frame"
MAX_INCOMING_PRIVATE_DATA = 512
MAX_PRIVATE_DATA = 252  # Linux takes 256 bytes, the read depths among them
MAX_READ_DEPTH = 128
UNNEGOTIATED_DEPTH = 0x3FFF  # RFC 6581, section 9.1


class FrameHeader(NamedTuple):  # RFC 6581, section 6
    key: Annotated[bytes, Bytes(16)]
    markers: Annotated[bool, Flag]
    crc: Annotated[bool, Flag]
    rejected: Annotated[bool, Flag]
    enhanced: Annotated[bool, Flag, Padding(4)]
    revision: Annotated[int, Int8ub]
    private_length: Annotated[int, Int16ub]


class Enhancement(NamedTuple):  # RFC 6581, section 9
    peer_to_peer: Annotated[bool, Flag] = False
    ready_by_send: Annotated[bool, Flag] = False
    inbound_reads: Annotated[int, BitsInteger(14)] = UNNEGOTIATED_DEPTH
    ready_by_write: Annotated[bool, Flag] = False
    ready_by_read: Annotated[bool, Flag] = False
    outbound_reads: Annotated[int, BitsInteger(14)] = UNNEGOTIATED_DEPTH


FRAME_HEADER = Layout(FrameHeader)
ENHANCEMENT = Layout(Enhancement)


@dataclass(frozen=True, kw_only=True)
class Frame:
    """A request or a reply."""

    markers: bool
    crc: bool
    revision: int
    enhancement: Enhancement | None
    private_data: bytes
    rejected: bool = False

    def encode(self, key: bytes) -> bytes:
        check_private_data(self.private_data)
        body = (
            ENHANCEMENT.build(self.enhancement) if self.enhancement else b""
        ) + self.private_data
        flags = self.markers, self.crc, self.rejected, self.enhancement is not None
        return FRAME_HEADER.build(FrameHeader(key, *flags, self.revision, len(body))) + body

    @classmethod
    def decode(cls, header: FrameHeader, body: bytes) -> "Frame":
        enhancement = None
        # Linux leaves the flag set in a bare rejection.
        if header.revision > 1 and header.enhanced and (body or not header.rejected):
            enhancement, body = ENHANCEMENT.parse(body), body[ENHANCEMENT.size :]
        return cls(
            markers=header.markers,
            crc=header.crc,
            revision=header.revision,
            enhancement=enhancement,
            private_data=body,
            rejected=header.rejected,
        )


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What holds for one end of a connection."""

    initiator: bool
    crc: bool
    sends_markers: bool
    receives_markers: bool
    outbound_reads: int
    sends_ready_write: bool = False
    awaits_ready_send: bool = False
    failure: Cause | None = None


def check_private_data(private_data: bytes) -> None:
    if len(private_data) > MAX_PRIVATE_DATA:
        raise ValueError(f"iWARP carries at most {MAX_PRIVATE_DATA} bytes of private data")


def _offered_depth(read_depth: int) -> int:
    # Linux rounds our inbound depth up to a power of two, so we round it down first.
    return 1 << read_depth.bit_length() >> 1


def make_request(options: Options, read_depth: int, private_data: bytes) -> Frame:
    enhancement = Enhancement(
        peer_to_peer=options.peer_to_peer,
        ready_by_write=options.peer_to_peer,
        inbound_reads=_offered_depth(read_depth),
        outbound_reads=read_depth,
    )
    return Frame(
        markers=options.markers,
        crc=options.crc,
        revision=options.mpa_revision,
        enhancement=enhancement if options.mpa_revision > 1 else None,
        private_data=private_data,
    )


def make_reply(
    options: Options, request: Frame, read_depth: int, private_data: bytes, *, rejected: bool
) -> Frame:
    enhancement = None
    if asked := request.enhancement:
        # One ready signal is named: the first of Write, Read and Send that the peer offers.
        by_read = asked.ready_by_read and not asked.ready_by_write
        by_send = asked.ready_by_send and not (asked.ready_by_write or asked.ready_by_read)
        inbound, outbound = _offered_depth(read_depth), min(read_depth, asked.inbound_reads)
        if asked.peer_to_peer and by_read:
            inbound = max(inbound, 1)
        if asked.outbound_reads == UNNEGOTIATED_DEPTH:
            inbound = UNNEGOTIATED_DEPTH
        if asked.inbound_reads == UNNEGOTIATED_DEPTH:
            outbound = UNNEGOTIATED_DEPTH
        enhancement = Enhancement(
            peer_to_peer=asked.peer_to_peer,
            ready_by_send=asked.peer_to_peer and by_send,
            ready_by_read=asked.peer_to_peer and by_read,
            ready_by_write=asked.peer_to_peer and not (by_read or by_send),
            inbound_reads=inbound,
            outbound_reads=outbound,
        )
    return Frame(
        markers=options.markers,
        crc=options.crc or request.crc,
        revision=request.revision,
        enhancement=enhancement,
        private_data=private_data,
        rejected=rejected,
    )


def settle(ours: Frame, theirs: Frame, read_depth: int, *, initiator: bool) -> Terms:
    offered, heard = ours.enhancement or Enhancement(), theirs.enhancement or Enhancement()
    signals_ready = initiator and offered.peer_to_peer and heard.peer_to_peer
    failure = None
    if signals_ready and not heard.ready_by_write:
        failure = Cause.NO_READY_SIGNAL
    elif initiator and MAX_READ_DEPTH < heard.outbound_reads < UNNEGOTIATED_DEPTH:
        failure = Cause.READ_DEPTH
    return Terms(
        initiator=initiator,
        crc=ours.crc or theirs.crc,
        sends_markers=theirs.markers,
        receives_markers=ours.markers,
        outbound_reads=min(read_depth, heard.inbound_reads),
        sends_ready_write=signals_ready,
        awaits_ready_send=offered.ready_by_send,
        failure=failure,
    )
