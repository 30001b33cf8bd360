"""The headers of IPv4 (RFC 791), IPv6 (RFC 8200) and UDP (RFC 768)."""

from ipaddress import ip_address
from typing import Annotated, NamedTuple

from construct import Bytes, Int8ub, Int16ub, Int32ub

from .layout import Layout

DONT_FRAGMENT = 0x4000


class Ipv4(NamedTuple):
    version_and_size: Annotated[int, Int8ub]
    service: Annotated[int, Int8ub]
    length: Annotated[int, Int16ub]
    identification: Annotated[int, Int16ub]
    fragment: Annotated[int, Int16ub]
    hops: Annotated[int, Int8ub]
    protocol: Annotated[int, Int8ub]
    checksum: Annotated[int, Int16ub]
    source: Annotated[bytes, Bytes(4)]
    destination: Annotated[bytes, Bytes(4)]


class Ipv6(NamedTuple):
    version_and_flow: Annotated[int, Int32ub]
    length: Annotated[int, Int16ub]
    protocol: Annotated[int, Int8ub]
    hops: Annotated[int, Int8ub]
    source: Annotated[bytes, Bytes(16)]
    destination: Annotated[bytes, Bytes(16)]


class Udp(NamedTuple):
    source_port: Annotated[int, Int16ub]
    destination_port: Annotated[int, Int16ub]
    length: Annotated[int, Int16ub]
    checksum: Annotated[int, Int16ub]


IPV4, IPV6, UDP = Layout(Ipv4), Layout(Ipv6), Layout(Udp)


class Flow(NamedTuple):
    source: bytes
    destination: bytes
    source_port: int
    destination_port: int


def packed(host: str) -> bytes:
    return ip_address(host.partition("%")[0]).packed
