"""The addresses that a server listens on, and those at which it is then reached."""

import ctypes
import errno
import re
import socket
from collections.abc import Iterable, Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address

from rdma import Address
from rdma.sockets import resolve

from .access import AccessRules

_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:\[\]]+))(?::(?P<port>[0-9]{1,5}))?")
_MAX_PORT = 0xFFFF
_IFF_UP = 1
_ADDRESS_IN_SOCKADDR = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}  # Offset and size.


class _InterfaceAddress(ctypes.Structure):
    """The start of `struct ifaddrs`."""

    _fields_ = (
        ("following", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def split_host(text: str) -> tuple[str, int | None]:
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or int(match["port"] or 0) > _MAX_PORT:
        raise OSError(
            errno.EINVAL, f"{text!r}: write HOST:PORT, such as 127.0.0.1:2049 or [::1]:2049"
        )
    return match["v6"] or match["host"], int(match["port"]) if match["port"] else None


async def resolve_listening(
    listen: Iterable[str], default_ports: Sequence[int]
) -> list[list[Address]]:
    """For each `HOST[:PORT]` and port, the addresses that the host stands for."""
    groups = []
    for text in listen:
        try:
            host, chosen = split_host(text)
        except OSError as error:
            raise OSError(error.errno, f"cannot listen on {error.strerror}") from None
        for port in default_ports if chosen is None else [chosen]:
            groups.append(await resolve(host, port))
    return groups


def reachable_at(listening: Address, rules: AccessRules) -> list[Address]:
    """`listening`, or for a wildcard this machine's addresses, with the admitted ones first."""
    wildcard = ip_address(listening.host)
    if not wildcard.is_unspecified:
        return [listening]
    hosts = [
        host
        for host in _own_addresses()
        if host.version == wildcard.version
        and not (host.version == 6 and host.is_link_local)  # Useless without the client's zone.
        and (rules.covers(host) or not host.is_loopback)
    ]
    hosts.sort(key=lambda host: not rules.covers(host))
    loopback = ip_address("127.0.0.1" if wildcard.version == 4 else "::1")
    return [Address(str(host), listening.port) for host in hosts or [loopback]]


def _own_addresses() -> Iterator[IPv4Address | IPv6Address]:
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        return
    try:
        pointer = first.value
        while pointer:
            interface = _InterfaceAddress.from_address(pointer)
            if interface.address and interface.flags & _IFF_UP:
                family = ctypes.c_ushort.from_address(interface.address).value
                for known, (offset, size) in _ADDRESS_IN_SOCKADDR.items():
                    if family == known:
                        yield ip_address(ctypes.string_at(interface.address + offset, size))
            pointer = interface.following
    finally:
        libc.freeifaddrs(first)
