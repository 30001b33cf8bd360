"""Plain non-blocking TCP sockets, with errors that name a cause and a remedy."""

import contextlib
import errno
import ipaddress
import logging
import os
import random
import socket
import struct
from typing import Any

import trio

from .pcap.scope import tap_stream
from .verbs import Address

logger = logging.getLogger(__name__)

LISTEN_BACKLOG = 1024
RESERVED_PORTS = range(665, 1024)  # those of Linux's NFS client
EXHAUSTION_PAUSE = 0.1
KEEPALIVE_IDLE = 60
KEEPALIVE_INTERVAL = 10

_EXHAUSTED = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}
# accept(2): errors of the one connection that was waiting, not of the listener.
_CONNECTION_LOST = {
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ENONET,
    errno.ENOPROTOOPT,
    errno.ENOTCONN,
    errno.EOPNOTSUPP,
    errno.EPERM,
    errno.EPROTO,
    errno.ETIMEDOUT,
}
_CONNECT_REMEDIES = {
    errno.ECONNREFUSED: "check that the server is running and listens on that address and port",
    errno.EHOSTUNREACH: "check the address, and that the host is up",
    errno.ENETUNREACH: "check the address and this machine's routes",
    errno.ETIMEDOUT: "check the address, and that no firewall drops the port",
}
_LISTEN_REMEDIES = {
    errno.EADDRINUSE: "stop the program that holds the port (`ss -ltunp` names it) or pick another",
    errno.EADDRNOTAVAIL: "give an address of this machine (`ip address` lists them)",
    errno.EACCES: "ports below 1024 need root, so pick a higher one",
}


def address_of(sockname: tuple[Any, ...]) -> Address:
    """Convert what `getsockname`, `getpeername` or `getaddrinfo` returns."""
    host, port = sockname[:2]
    if ":" in host:
        if mapped := ipaddress.IPv6Address(host).ipv4_mapped:
            host = str(mapped)
        elif "%" not in host and len(sockname) > 3 and sockname[3]:
            host = f"{host}%{sockname[3]}"
    return Address(host, port)


async def resolve(host: str, port: int) -> list[Address]:
    """Every address of `host`, best first. Never empty."""
    if not 0 <= port <= 0xFFFF:
        raise ValueError(f"port {port} is not between 0 and 65535")
    try:
        found = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "not a valid host name"
        raise OSError(
            errno.EHOSTUNREACH,
            f"cannot resolve {host!r}: {cause}; check the spelling, or give a numeric address",
        ) from None
    return list(dict.fromkeys(address_of(entry[4]) for entry in found))


async def connect_tcp(address: Address, *, reserved_port: bool = False) -> socket.socket:
    """Connect. With `reserved_port`, use a source port below 1024 if this process may."""
    await trio.lowlevel.checkpoint()
    try:
        if reserved_port:
            for source_port in random.sample(RESERVED_PORTS, len(RESERVED_PORTS)):
                try:
                    return await _connect_from(source_port, address)
                except PermissionError:
                    break
                except OSError as error:
                    if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                        raise
        return await _connect_from(0, address)
    except OSError as error:
        raise _explain(error, f"cannot connect to {address}", _CONNECT_REMEDIES) from None


async def connect_to_host(host: str, port: int, *, reserved_port: bool = False) -> socket.socket:
    """`connect_tcp` to each address of `host` until one answers."""
    *first, last = await resolve(host, port)
    for address in first:
        with contextlib.suppress(OSError):
            return await connect_tcp(address, reserved_port=reserved_port)
    return await connect_tcp(last, reserved_port=reserved_port)


async def _connect_from(source_port: int, address: Address) -> socket.socket:
    connection, sockname = _open_socket(address)
    try:
        tune_connection(connection)
        if source_port:
            # There are few reserved ports, so those in TIME_WAIT must serve again.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            connection.bind(("", source_port))
        code = connection.connect_ex(sockname)
        if code == errno.EINPROGRESS:
            await trio.lowlevel.wait_writable(connection)
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # With nobody listening on a local port, TCP can connect a socket to itself.
        if not code and connection.getsockname() == connection.getpeername():
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            code = errno.ECONNREFUSED
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        connection.close()
        raise
    return tap_stream(connection, accepted=False)


def listen_tcp(address: Address) -> socket.socket:
    """Listen on exactly `address`: an IPv6 wildcard does not take IPv4 too."""
    try:
        with contextlib.ExitStack() as on_failure:
            listener, sockname = _open_socket(address)
            on_failure.enter_context(listener)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if listener.family == socket.AF_INET6:
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            listener.bind(sockname)
            listener.listen(LISTEN_BACKLOG)
            on_failure.pop_all()
    except OSError as error:
        raise explain_listen_error(error, str(address)) from None
    return listener


async def accept_tcp(listener: socket.socket) -> socket.socket:
    """Wait for a connection, outlasting aborted ones and any shortage of descriptors."""
    warned = False
    while True:
        await trio.lowlevel.wait_readable(listener)
        try:
            connection, _ = listener.accept()
        except BlockingIOError:
            continue
        except OSError as error:
            if error.errno in _EXHAUSTED:
                if not warned:
                    logger.warning("cannot accept: %s; raise `ulimit -n`", error.strerror)
                warned = True
                await trio.sleep(EXHAUSTION_PAUSE)
            elif error.errno not in _CONNECTION_LOST:
                raise
        else:
            tune_connection(connection)
            return tap_stream(connection, accepted=True)


def tune_connection(connection: socket.socket) -> None:
    """Never block, never delay small messages, and notice a peer that vanishes while idle."""
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_IDLE)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_INTERVAL)


def reset_on_close(connection: socket.socket) -> None:
    """Have closing discard what is unsent, which TCP would go on delivering for minutes."""
    with contextlib.suppress(OSError):  # it is closed already
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def close_socket(sock: socket.socket) -> None:
    """Close; tasks that wait on the socket get `trio.ClosedResourceError`. Safe to repeat."""
    if sock.fileno() != -1:
        trio.lowlevel.notify_closing(sock)
        sock.close()


def socket_name(address: Address) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    # getaddrinfo turns a zone (fe80::1%eth0) into the scope that the kernel wants.
    family, _, _, _, sockname = socket.getaddrinfo(
        address.host.encode(), address.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
    )[0]
    return family, sockname


def _open_socket(address: Address) -> tuple[socket.socket, tuple[Any, ...]]:
    family, sockname = socket_name(address)
    sock = socket.socket(family, socket.SOCK_STREAM)
    sock.setblocking(False)
    return sock, sockname


def address_in_use(address: Address) -> OSError:
    error = OSError(errno.EADDRINUSE, "Address already in use")
    return explain_listen_error(error, str(address))


def explain_listen_error(error: OSError, place: str) -> OSError:
    return _explain(error, f"cannot listen on {place}", _LISTEN_REMEDIES)


def _explain(error: OSError, failure: str, remedies: dict[int, str]) -> OSError:
    message = f"{failure}: {str(error.strerror).lower()}"
    if remedy := remedies.get(error.errno or 0):
        message += f"; {remedy}"
    return OSError(error.errno, message)
