"""Drives synchronous protocol code from a non-blocking socket."""

import socket
from collections.abc import Callable

import trio
from trio.lowlevel import ParkingLot, wait_readable, wait_writable

from .nurseries import open_background_nursery

RECEIVES_PER_TURN = 8


class Pump:
    """Calls `receive` when the socket has input, and `transmit` after it or after `wake`.

    `receive` reads once, handles what it read, and returns whether more may be waiting.
    `transmit` writes what it can, and returns False if it stopped with output left. Either ends
    the pump by raising. Output that handlers queue leaves in one batch.
    """

    def __init__(
        self, connection: socket.socket, receive: Callable[[], bool], transmit: Callable[[], bool]
    ) -> None:
        self._connection = connection
        self._receive = receive
        self._transmit = transmit
        self._scope = trio.CancelScope()
        self._idle_transmitter = ParkingLot()
        self._paused_receiver = ParkingLot()
        self._paused = False
        self._receiving = False
        self._output_due = True

    def wake(self) -> None:
        """Have `transmit` called soon."""
        if not (self._receiving or self._output_due):
            self._output_due = True
            self._idle_transmitter.unpark()

    def pause(self) -> None:
        """Leave input in the socket, so that TCP holds the peer back."""
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        self._paused_receiver.unpark()

    def stop(self) -> None:
        """Make `run` return. The socket stays open."""
        self._scope.cancel()

    async def run(self) -> None:
        try:
            with self._scope:
                async with open_background_nursery() as nursery:
                    nursery.start_soon(self._keep_transmitting)
                    await self._keep_receiving()
        except ExceptionGroup as group:
            # A reset fails both directions at once, and callers expect one bare error.
            if all(isinstance(error, OSError) for error in group.exceptions):
                raise group.exceptions[0] from None
            raise

    async def _keep_receiving(self) -> None:
        while True:
            await wait_readable(self._connection)
            for _ in range(RECEIVES_PER_TURN):
                while self._paused:
                    await self._paused_receiver.park()
                if self._scope.cancel_called:
                    return
                self._receiving = True
                more = self._receive()
                self._receiving = False
                if not (self._output_due or self._transmit()):
                    self.wake()
                if not more:
                    break

    async def _keep_transmitting(self) -> None:
        while True:
            while not self._output_due:
                await self._idle_transmitter.park()
            self._output_due = False
            if not self._transmit():
                self._output_due = True
                await wait_writable(self._connection)
            elif self._output_due:  # `transmit` called `wake`, and could do so for ever
                await trio.lowlevel.checkpoint()
