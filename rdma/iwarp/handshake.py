"""Carries MPA's request and reply over a socket, reading not one byte beyond them."""

import errno
import socket

import trio

from ..errors import RdmaError
from ..sockets import address_of, tune_connection
from ..verbs import Address
from .mpa import FRAME_HEADER, MAX_INCOMING_PRIVATE_DATA, REPLY_KEY, Frame
from .tapping import tap_handshake


class Handshake:
    """A TCP connection that is not yet a queue pair."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        self.connection = connection
        self._timeout = timeout
        tap_handshake(connection)
        try:
            tune_connection(connection)
            self.local_address: Address = address_of(connection.getsockname())
            self.peer_address: Address = address_of(connection.getpeername())
        except OSError as error:
            message = f"cannot start iWARP on the TCP connection: {error.strerror}"
            raise RdmaError(error.errno, message) from None

    def send(self, frame: bytes) -> None:
        try:
            # A frame is far smaller than the least buffer that a socket can have.
            self.connection.sendall(frame, socket.MSG_NOSIGNAL)
        except OSError as error:
            message = f"{self.peer_address} left during the iWARP handshake: {error.strerror}"
            raise RdmaError(error.errno, message) from None

    async def receive(self, key: bytes) -> Frame:
        with trio.move_on_after(self._timeout):
            header = FRAME_HEADER.parse(await self._read(FRAME_HEADER.size, key))
            if header.revision not in (1, 2):
                raise self._malformed(f"revision {header.revision}, not 1 or 2")
            if header.private_length > MAX_INCOMING_PRIVATE_DATA:
                raise self._malformed(f"{header.private_length} bytes of private data")
            body = await self._read(header.private_length, key, check_key=False)
            try:
                return Frame.decode(header, body)
            except ValueError:
                raise self._malformed("no room for the read depths that it announces") from None
        raise self._not_iwarp(errno.ETIMEDOUT, f"was silent for {self._timeout:g} s", key)

    async def _read(self, size: int, key: bytes, *, check_key: bool = True) -> bytes:
        data = b""
        while len(data) < size:
            await trio.lowlevel.wait_readable(self.connection)
            try:
                piece = self.connection.recv(size - len(data))
            except BlockingIOError:
                continue
            except OSError:
                piece = b""
            if not piece:
                raise self._not_iwarp(errno.ECONNRESET, "closed the connection", key)
            data += piece
            if check_key and not key.startswith(data[: len(key)]):
                raise self._not_iwarp(errno.EPROTO, "spoke another protocol", key)
        return data

    def _malformed(self, fault: str) -> RdmaError:
        return RdmaError(errno.EPROTO, f"{self.peer_address} sent an MPA frame with {fault}")

    def _not_iwarp(self, code: int, behaviour: str, key: bytes) -> RdmaError:
        message = f"{self.peer_address} {behaviour} instead of completing the iWARP handshake"
        if key == REPLY_KEY:
            message += "; check that this port serves RDMA, and that the server allows this client"
        return RdmaError(code, message)
