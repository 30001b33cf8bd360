"""The invariant CRC, against packets that others made."""

import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma.ib.roce import icrc
from rdma.ip import IPV4, IPV6, UDP, Flow
from tests.rdma.pairs import c_loop, pattern

# Whole IP packets. All but the first have bits set in fields that the ICRC must ignore.
PACKETS = {
    "Scapy 2.8, identification 0": """
        450000340000400040114e7dc0000201 c6336407c00012b7002000000470ffff
        0012345680abcdef68656c6c6f000000 bcece948""",
    "Scapy 2.8, identification 0xbeef": """
        456a0034beef40000311cc23c0000201 c6336407c00012b7002000000470ffff
        8012345680abcdef68656c6c6f000000 62fa773b""",
    "Scapy 2.8, IPv6": """
        66a123450020110320010db800000000 000000000000000120010db800000000
        0000000000020007c00012b700200000 0470ffff8012345680abcdef68656c6c 6f0000008a26d155""",
    "a ConnectX-4 Lx's congestion notice, as captured by the Scapy project": """
        45c2003c718c4000401191610a001101 0a001201000012b7002800008100ffff
        40000118000000000000000000000000 000000000000000082fd002a""",
}
every_packet = pytest.mark.parametrize("text", PACKETS.values(), ids=PACKETS)


def dissect(text):
    """The flow, the UDP payload, and the identification."""
    packet = bytes.fromhex(text)
    layout = IPV4 if packet[0] >> 4 == 4 else IPV6
    ip, udp = layout.parse(packet), UDP.parse(packet, layout.size)
    flow = Flow(ip.source, ip.destination, udp.source_port, udp.destination_port)
    return flow, packet[layout.size + UDP.size :], getattr(ip, "identification", 0)


@every_packet
def test_we_compute_and_accept_what_others_do(text):
    flow, datagram, identification = dissect(text)
    crc = icrc.compute(flow, datagram[: -icrc.SIZE], identification)
    assert crc.to_bytes(icrc.SIZE, "little") == datagram[-icrc.SIZE :]
    assert icrc.is_good(flow, datagram)


@every_packet
def test_a_flipped_bit_shows_unless_routers_may_flip_it(text):
    flow, datagram, _ = dissect(text)
    for bit in range(8 * len(datagram)):
        damaged = bytearray(datagram)
        damaged[bit // 8] ^= 1 << bit % 8
        assert icrc.is_good(flow, damaged) == (bit // 8 == 4)


@every_packet
def test_a_packet_of_another_flow_is_refused(text):
    flow, datagram, _ = dissect(text)
    for field, value in zip(Flow._fields, (flow.destination, flow.source, 1, 1), strict=True):
        assert not icrc.is_good(flow._replace(**{field: value}), datagram)


@given(st.integers(0, 0xFFFF), st.integers(12, 4200))
def test_every_identification_passes_at_every_size(identification, size):
    flow, packet = Flow(bytes(4), b"\x7f\0\0\1", 1, 4791), pattern(size)
    crc = icrc.compute(flow, packet, identification)
    assert icrc.is_good(flow, packet + crc.to_bytes(icrc.SIZE, "little"))


def test_crc_in_c_matches_zlib_at_every_length_and_alignment():
    crcs, data = c_loop().crc32_by_each_method, memoryview(pattern(66_000))
    for size in [*range(1700), *range(4000, 4200), *range(6100, 8000, 7), 65536]:
        view = data[size % 67 : size % 67 + size]
        assert set(crcs(view)) == {zlib.crc32(view)}
