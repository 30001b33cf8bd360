"""A TCP socket that records its traffic."""

import random
import socket
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from ..ip import Flow, packed
from ..sockets import address_of
from ..software.buffers import gather
from .file import CaptureFile
from .packets import ACK, FIN, MAX_SEGMENT, PSH, RST, SYN, tcp_packet

Measure: TypeAlias = Callable[[memoryview, int], int]
"""Takes bytes that begin a frame, and their offset in the stream. Returns the frame's size, or
more than it was given if it cannot tell yet."""


class _Direction:
    opposite: "_Direction"

    def __init__(self, flow: Flow, write: Callable[[bytes], None]) -> None:
        self._flow, self._write = flow, write
        self._sequence = random.SystemRandom().getrandbits(32)
        self._pending = b""
        self._ended = False
        self.cut_by(lambda stream, _: len(stream))

    def cut_by(self, measure: Measure) -> None:
        self._measure, self._offset = measure, 0

    def emit(self, flags: int, data: bytes = b"") -> None:
        self._write(tcp_packet(self._flow, flags, self._sequence, self.opposite._sequence, data))
        self._sequence += len(data) + bool(flags & (SYN | FIN))

    def carry(self, data: bytes) -> None:
        stream = memoryview(self._pending + data)
        while stream and (size := self._measure(stream, self._offset)) <= len(stream):
            self._emit_segments(bytes(stream[:size]))
            stream, self._offset = stream[size:], self._offset + size
        self._pending = bytes(stream)

    def flush(self) -> None:
        self._emit_segments(self._pending)
        self._pending = b""

    def end(self, flag: int) -> None:
        if not self._ended:
            self._ended = True
            self.flush()
            self.emit(flag | ACK)

    def _emit_segments(self, data: bytes) -> None:
        for start in range(0, len(data), MAX_SEGMENT):
            self.emit(PSH | ACK, data[start : start + MAX_SEGMENT])


class TappedStream(socket.socket):
    """Takes over the descriptor of an established, non-blocking connection."""

    def __init__(self, connection: socket.socket, file: CaptureFile, *, accepted: bool) -> None:
        local, peer = address_of(connection.getsockname()), address_of(connection.getpeername())
        super().__init__(fileno=connection.detach())
        self.setblocking(False)
        outward = Flow(packed(local.host), packed(peer.host), local.port, peer.port)
        inward = Flow(packed(peer.host), packed(local.host), peer.port, local.port)
        write = (lambda _: None) if inward in file.ends else file.write
        file.ends.add(outward)
        self._file, self._flow = file, outward
        self._out, self._in = _Direction(outward, write), _Direction(inward, write)
        self._out.opposite, self._in.opposite = self._in, self._out
        active = self._in if accepted else self._out
        active.emit(SYN)
        active.opposite.emit(SYN | ACK)
        active.emit(ACK)

    def cut_frames(self, sent: Measure, received: Measure) -> None:
        """From here on, show each frame in a segment of its own."""
        self._out.cut_by(sent)
        self._in.cut_by(received)

    def send(self, data: Any, flags: int = 0, /) -> int:
        count = super().send(data, flags)
        self._record(self._out, [data], count)
        return count

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        super().sendall(data, flags)
        self._record(self._out, [data], len(data))

    def sendmsg(self, buffers: Iterable[Any], /, *options: Any) -> int:
        pieces = list(buffers)
        count = super().sendmsg(pieces, *options)
        self._record(self._out, pieces, count)
        return count

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        if flags & socket.MSG_PEEK:
            return super().recv(size, flags)
        buffer = bytearray(size)
        return bytes(buffer[: self.recv_into(buffer, size, flags)])

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        try:
            count = super().recv_into(buffer, nbytes, flags)
        except ConnectionResetError:
            self._in.end(RST)
            raise
        self._record(self._in, [memoryview(buffer)[:count]], count)
        if len(buffer) and not count:
            self._in.end(FIN)
        return count

    def shutdown(self, how: int, /) -> None:
        super().shutdown(how)
        if how != socket.SHUT_RD:
            self._out.end(FIN)

    def close(self) -> None:
        if self.fileno() != -1:
            self._in.flush()
            self._out.end(FIN)
            self._file.ends.discard(self._flow)
        super().close()

    def _record(self, direction: _Direction, pieces: list[Any], count: int) -> None:
        if self._file.is_open:
            direction.carry(gather(tuple(pieces), 0, count))
