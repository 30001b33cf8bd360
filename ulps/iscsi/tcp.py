"""PDUs over TCP, with their digests: what the datamovers of both ends share."""

import socket
from collections.abc import Callable

from google_crc32c import extend as crc32c

from rdma import Buffer

from ..buffers import BufferPool
from ..framing import FrameStream, protocol_error
from .negotiation import LOGIN_SEGMENT, Parameters
from .pdus import HEADER_SIZE, PREFIX, Header, decode_header, encode_header

DIGEST_SIZE = 4


def _digest(*pieces: Buffer) -> bytes:
    crc = 0
    for piece in pieces:
        crc = crc32c(crc, piece)
    return crc.to_bytes(DIGEST_SIZE, "little")


class PduStream:
    """`deliver` gets each header and its data, to keep or to give back to `pool`.

    A wrong digest ends the connection, which is all that error recovery level 0 allows.
    """

    def __init__(
        self,
        connection: socket.socket,
        pool: BufferPool,
        deliver: Callable[[Header, memoryview], None],
    ) -> None:
        self._deliver = deliver
        self._header_digest = self._data_digest = 0
        self._max_data = LOGIN_SEGMENT
        self._data_at = self._data_length = 0
        self.frames = FrameStream(connection, pool, HEADER_SIZE, self._measure, self._take)

    def enter_full_feature(self, parameters: Parameters) -> None:
        self._header_digest = DIGEST_SIZE * parameters.header_digest
        self._data_digest = DIGEST_SIZE * parameters.data_digest
        self._max_data = parameters.receive_segment

    def send(
        self, header: Header, data: Buffer = b"", on_sent: Callable[[], None] | None = None
    ) -> None:
        """`data` must not change until it is sent."""
        encoded, padding = encode_header(header, len(data)), bytes(-len(data) % 4)
        if self._header_digest:
            encoded += _digest(encoded)
        if self._data_digest and data:
            padding += _digest(data, padding)
        self.frames.send((encoded, data, padding), on_sent)

    def _measure(self, header: memoryview) -> int:
        _, additional_words, length = PREFIX.parse(header)
        if length > self._max_data:
            raise protocol_error(f"it is not iSCSI, or a PDU holds over {self._max_data} bytes")
        self._data_at = HEADER_SIZE + 4 * additional_words + self._header_digest
        self._data_length = length
        return self._data_at + (length and length + -length % 4 + self._data_digest)

    def _take(self, frame: memoryview) -> None:
        at, length = self._data_at, self._data_length
        if self._header_digest and frame[at - DIGEST_SIZE : at] != _digest(
            frame[: at - DIGEST_SIZE]
        ):
            raise protocol_error("a PDU's header digest is wrong")
        if self._data_digest and length and frame[-DIGEST_SIZE:] != _digest(frame[at:-DIGEST_SIZE]):
            raise protocol_error("a PDU's data digest is wrong")
        self._deliver(decode_header(frame), frame[at : at + length])
