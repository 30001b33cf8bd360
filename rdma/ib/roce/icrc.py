"""The invariant CRC of RoCEv2 (InfiniBand Architecture, annex A17), in Python.

It covers the IP and UDP headers, which a UDP socket neither takes nor shows. So they are rebuilt,
with ones in the fields that routers may change.
"""

import functools
import socket
import zlib

from ...ip import DONT_FRAGMENT, IPV4, IPV6, UDP, Flow, Ipv4, Ipv6, Udp
from ...verbs import Buffer

SIZE = 4

_POLYNOMIAL = 0xEDB88320
_MASKED_ROUTE_HEADER = b"\xff" * 8
_AFTER_IDENTIFICATION = 14  # bytes of the IPv4 header


def compute(flow: Flow, packet: Buffer, identification: int = 0) -> int:
    """`packet` runs from the base header to the padding."""
    length, protocol = UDP.size + len(packet) + SIZE, socket.IPPROTO_UDP
    if len(flow.source) == 4:
        fields = (IPV4.size + length, identification, DONT_FRAGMENT, 0xFF, protocol, 0xFFFF)
        ip = IPV4.build(Ipv4(0x45, 0xFF, *fields, flow.source, flow.destination))
    else:
        ip = IPV6.build(Ipv6(0x6FFFFFFF, length, protocol, 0xFF, flow.source, flow.destination))
    udp = UDP.build(Udp(flow.source_port, flow.destination_port, length, 0xFFFF))
    headers = b"".join((_MASKED_ROUTE_HEADER, ip, udp, packet[:4], b"\xff"))
    return zlib.crc32(packet[5:], zlib.crc32(headers))


def is_good(flow: Flow, datagram: Buffer) -> bool:
    """IPv4's identification is hidden, so any of its values may explain the ICRC.

    That leaves 16 of the 32 bits to find damage. A CRC is linear: the difference from the ICRC
    for identification 0 is the identification, shifted through the bytes that follow it.
    """
    packet = datagram[:-SIZE]
    difference = compute(flow, packet) ^ int.from_bytes(datagram[-SIZE:], "little")
    if not difference or len(flow.source) != 4:
        return not difference
    return (
        _multiply(difference, _unshift(2 + _AFTER_IDENTIFICATION + UDP.size + len(packet)))
        < 1 << 16
    )


def _multiply(first: int, second: int) -> int:
    """Modulo the polynomial, with the highest bit standing for 1."""
    product = 0
    for bit in reversed(range(32)):
        if first >> bit & 1:
            product ^= second
        second = second >> 1 ^ (_POLYNOMIAL if second & 1 else 0)
    return product


@functools.lru_cache(maxsize=1024)
def _unshift(size: int) -> int:
    """The factor that undoes a shift through `size` bytes."""
    factor, square = 1 << 31, (_POLYNOMIAL << 1 | 1) & 0xFFFFFFFF  # 1, and the inverse of x
    for bit in reversed(f"{8 * size:b}"):
        if bit == "1":
            factor = _multiply(factor, square)
        square = _multiply(square, square)
    return factor
