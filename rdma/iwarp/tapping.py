"""Tells `rdma.capture` where MPA's frames end. Wireshark needs each in a segment of its own."""

import socket

from ..pcap.streams import TappedStream
from . import fpdu, markers
from .mpa import FRAME_HEADER, Terms


def tap_handshake(connection: socket.socket) -> None:
    if isinstance(connection, TappedStream):
        connection.cut_frames(_handshake_size, _handshake_size)


def _handshake_size(stream: memoryview, _: int) -> int:
    if len(stream) < FRAME_HEADER.size:
        return FRAME_HEADER.size
    return FRAME_HEADER.size + FRAME_HEADER.parse(stream).private_length


def tapped_loops(
    connection: socket.socket, terms: Terms
) -> tuple[fpdu.Receiver, fpdu.Transmitter] | None:
    """If it is being recorded: the Python loops, using its methods instead of its descriptor."""
    if not isinstance(connection, TappedStream):
        return None
    connection.cut_frames(
        markers.frame_size if terms.sends_markers else _unmarked_size,
        markers.frame_size if terms.receives_markers else _unmarked_size,
    )
    receiver = (markers.MarkedReceiver if terms.receives_markers else fpdu.Receiver)(terms.crc)
    sender = (markers.MarkingTransmitter if terms.sends_markers else fpdu.Transmitter)(terms.crc)
    receiver.read = lambda _, size: connection.recv(size)
    sender.send = lambda _, data, flags: connection.send(data, flags)
    return receiver, sender


def _unmarked_size(stream: memoryview, _: int) -> int:
    return fpdu.frame_size(stream)
