"""Length-prefixed frames over a TCP socket, moved in batches."""

import errno
import itertools
import socket
from collections import deque
from collections.abc import Callable, Iterable

from rdma import Buffer
from rdma.pump import Pump
from rdma.sockets import close_socket

from .buffers import POOLED_FROM, BufferPool, allocate_lazily

STAGING_SIZE = 64 << 10
MAX_BUFFERS_PER_WRITE = 512


class FrameStream:
    """Cuts input into frames, and queues output.

    `measure` gets the first `header_size` bytes of a frame and returns its whole size, or raises
    `OSError` to end the stream. `deliver` gets each frame, to keep or to give back to `pool`.
    """

    def __init__(
        self,
        connection: socket.socket,
        pool: BufferPool,
        header_size: int,
        measure: Callable[[memoryview], int],
        deliver: Callable[[memoryview], None],
    ) -> None:
        self._connection = connection
        self._pool = pool
        self._header_size = header_size
        self._measure = measure
        self._deliver = deliver
        self._staging = allocate_lazily(STAGING_SIZE)
        self._large_frame: memoryview | None = None
        self._due_size = 0
        """Of a large frame that has no buffer yet, so that a paused stream holds none."""
        self._filled = 0
        self._output: deque[Buffer] = deque()
        self._queued = self._sent = 0
        self._on_sent: deque[tuple[int, Callable[[], None]]] = deque()
        self.pump = Pump(connection, self._receive, self._transmit)

    async def run(self) -> None:
        """Return when the peer hangs up or the pump is stopped. Closes the socket."""
        try:
            await self.pump.run()
        finally:
            close_socket(self._connection)

    def send(self, pieces: Iterable[Buffer], on_sent: Callable[[], None] | None = None) -> None:
        for piece in pieces:
            if piece:
                self._output.append(piece)
                self._queued += len(piece)
        if on_sent is not None:
            self._on_sent.append((self._queued, on_sent))
        self.pump.wake()

    def _receive(self) -> bool:
        if self._due_size:
            self._large_frame, self._due_size = self._pool.take(self._due_size), 0
            self._large_frame[: self._filled] = self._staging[: self._filled]
        room = (self._large_frame or self._staging)[self._filled :]
        try:
            count = self._connection.recv_into(room)
        except BlockingIOError:
            return False
        if count == 0:
            self.pump.stop()
            return False
        self._filled += count
        if self._large_frame is None:
            self._cut_frames()
        elif count == len(room):
            frame, self._large_frame, self._filled = self._large_frame, None, 0
            self._deliver(frame)
        return count == len(room)

    def _cut_frames(self) -> None:
        staging, start, end = self._staging, 0, self._filled
        while end - start >= self._header_size:
            size = self._measure(staging[start : start + self._header_size])
            if size > end - start:
                if size >= POOLED_FROM:
                    self._due_size = size
                break
            self._deliver(memoryview(staging[start : start + size].tobytes()))
            start += size
        self._filled = end - start
        staging[: self._filled] = staging[start:end]

    def _transmit(self) -> bool:
        output = self._output
        if not output:
            return True
        try:
            batch = itertools.islice(output, MAX_BUFFERS_PER_WRITE)
            count = self._connection.sendmsg(batch, (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return False
        self._sent += count
        while count:
            piece = output.popleft()
            if len(piece) > count:
                output.appendleft(memoryview(piece)[count:])
                break
            count -= len(piece)
        while self._on_sent and self._on_sent[0][0] <= self._sent:
            self._on_sent.popleft()[1]()
        return not output


def protocol_error(message: str) -> OSError:
    return OSError(errno.EPROTO, message)
