"""MPA markers (RFC 5044, section 4.3). Few peers want them, so only Python inserts them."""

import socket
from collections.abc import Iterator

from .fpdu import CRC_SIZE, LENGTH_SIZE, Receiver, Transmitter, padded_size

INTERVAL = 512
MARKER_SIZE = 4
_POINTER_MASK = 0xFFFC


def _markers(stream_offset: int, size: int) -> Iterator[tuple[int, int]]:
    """For each marker of an FPDU with `size` bytes before its CRC: those before it, its pointer."""
    before = -stream_offset % INTERVAL
    # A marker that opens the FPDU holds 0, and the later ones point past it to the length field.
    pointer, step = before, INTERVAL if before else INTERVAL - MARKER_SIZE
    while before <= size:
        yield before, pointer
        before += INTERVAL - MARKER_SIZE
        pointer, step = pointer + step, INTERVAL


def frame_size(stream: memoryview, stream_offset: int) -> int:
    """The size of the first FPDU, with markers; more than `stream` holds, if it cannot tell."""
    start = 0 if stream_offset % INTERVAL else MARKER_SIZE
    size = padded_size(int.from_bytes(stream[start : start + LENGTH_SIZE]))
    return size + MARKER_SIZE * sum(1 for _ in _markers(stream_offset, size)) + CRC_SIZE


class MarkingTransmitter(Transmitter):
    """A peer that wants markers places segments as they come, so each FPDU starts a segment."""

    _send_flags = Transmitter._send_flags | socket.MSG_EOR
    _stream_offset = 0

    def _batch_is_full(self) -> bool:
        return bool(self._backlog)

    def _frame(self, fpdu: bytes) -> bytes:
        pieces, taken = [], 0
        for before, pointer in _markers(self._stream_offset, len(fpdu)):
            pieces += [fpdu[taken:before], pointer.to_bytes(MARKER_SIZE)]
            taken = before
        frame = b"".join([*pieces, fpdu[taken:]])
        self._stream_offset += len(frame) + CRC_SIZE
        return frame


class MarkedReceiver(Receiver):
    _stream_offset = 0

    def _frame_size(self, stream: memoryview) -> int:
        return frame_size(stream, self._stream_offset)

    def _unframe(self, frame: memoryview) -> memoryview | None:
        pieces, taken = [], 0
        for index, (before, pointer) in enumerate(_markers(self._stream_offset, len(frame))):
            at = before + index * MARKER_SIZE
            if at >= len(frame):
                break
            if (int.from_bytes(frame[at : at + MARKER_SIZE]) ^ pointer) & _POINTER_MASK:
                return None
            pieces.append(frame[taken:at])
            taken = at + MARKER_SIZE
        self._stream_offset += len(frame) + CRC_SIZE
        return memoryview(b"".join([*pieces, frame[taken:]]))
