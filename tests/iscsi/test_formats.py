"""The wire formats that both ends share, against construct and against the RFCs' diagrams."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rdma.test_layout import named
from ulps.iscsi import pdus
from ulps.iscsi.negotiation import Negotiation
from ulps.iscsi.text import decode_binary, decode_number, decode_text, encode_text
from ulps.iser import wire

LAYOUTS = {kind.__name__: layout for kind, layout in pdus.LAYOUTS.items()} | {
    "Prefix": pdus.PREFIX,
    "Control": wire.CONTROL,
    "Hello": wire.HELLO,
    "HelloReply": wire.HELLO_REPLY,
    "PrivateData": wire.PRIVATE_DATA,
}
# RFC 7143, section 11: the byte at which each whole-byte field ends.
ENDS = {
    "lun": 16, "isid": 14, "tsih": 16, "task_tag": 20, "transfer_tag": 24, "referenced_tag": 24,
    "expected_length": 24, "connection_id": 22, "cmd_sn": 28, "stat_sn": 28, "exp_stat_sn": 32,
    "exp_cmd_sn": 32, "max_cmd_sn": 36, "referenced_cmd_sn": 36, "data_sn": 40, "r2t_sn": 40,
    "exp_data_sn": 40, "offset": 44, "residual": 48, "length": 48, "cdb": 48, "response": 3,
    "event": 37, "parameter_1": 40, "parameter_2": 42, "parameter_3": 44, "time_to_wait": 42,
    "time_to_retain": 44, "max_version": 3, "min_version": 4, "active_version": 4,
}  # fmt: skip


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=25)
@given(st.data())
def test_layout_equals_its_construct(name, data):
    layout = LAYOUTS[name]
    raw = data.draw(st.binary(min_size=layout.size, max_size=layout.size))
    expected = named(layout.construct.parse(raw))
    assert layout.parse(raw)._asdict() == expected
    assert layout.build(layout.parse(raw)) == layout.construct.build(expected)
    with pytest.raises(ValueError, match="needs"):
        layout.parse(raw[: data.draw(st.integers(0, layout.size - 1))])


@pytest.mark.parametrize("kind", [kind for kind in pdus.LAYOUTS if kind is not pdus.Unknown])
def test_fields_lie_where_the_rfc_draws_them(kind):
    header = pdus.decode_header(bytes([kind().opcode, *range(2, 49)]))
    assert (type(header), pdus.LAYOUTS[kind].size) == (kind, 48)
    for name in ENDS.keys() & kind._fields:
        value = getattr(header, name)
        assert (value[-1] if isinstance(value, bytes) else value & 0xFF) == ENDS[name], name


@pytest.mark.parametrize(
    ("header", "start"),
    [
        (pdus.ScsiCommand(reads=True, attribute=2), "01c20000"),
        (pdus.ScsiCommand(immediate=True, final=False, writes=True), "41210000"),
        (pdus.ScsiResponse(overflow=True, status=2), "21840002"),
        (pdus.ScsiResponse(underflow=True), "21820000"),
        (pdus.DataIn(underflow=True, has_status=True, status=4), "25830004"),
        (pdus.LoginRequest(transit=True, stage=1, next_stage=3), "43870000"),
        (pdus.TextResponse(final=False, continues=True), "24400000"),
        (pdus.TaskRequest(function=5), "42850000"),
        (pdus.Reject(reason=9), "3f800900"),
    ],
)
def test_flags_and_data_length(header, start):
    assert pdus.encode_header(header, 0x123456)[:8].hex() == start + "00123456"


def test_iser_headers():
    control = wire.Control(has_read_buffer=True, read_key=0xAABBCCDD, read_address=7)
    assert wire.CONTROL.build(control).hex() == "14" + "00" * 15 + "aabbccdd0000000000000007"
    assert wire.HELLO.build(wire.Hello(read_depth=9)) == bytes.fromhex("20aa0009") + bytes(24)
    assert wire.HELLO_REPLY.build(wire.HelloReply(rejected=True))[:2].hex() == "31aa"
    assert wire.PRIVATE_DATA.build(wire.PrivateData(True, True)).hex() == "c0000000"


@given(st.lists(st.tuples(st.sampled_from(["A", "X-a.b"]), st.text().filter(str.isprintable))))
def test_text_survives(pairs):
    assert decode_text(encode_text(pairs)) == pairs


def test_values():
    assert decode_binary("K", "0xabc") == b"\x0a\xbc"
    assert decode_binary("K", "0BYWI=") == b"ab"
    assert decode_number("K", "0X10") == decode_number("K", "16") == 16
    for bad in ("", "0x", "0xzz", "0b!", "0xé"):
        with pytest.raises(OSError, match="neither"):
            decode_binary("K", bad)


@pytest.mark.parametrize(
    ("key", "own", "offer", "answer"),
    [
        ("HeaderDigest", "CRC32C,None", "MD5,None,CRC32C", "None"),
        ("DataDigest", "None", "CRC32C", "Reject"),
        ("InitialR2T", "No", "Yes", "Yes"),
        ("ImmediateData", "Yes", "No", "No"),
        ("MaxBurstLength", 4096, "0x2000", "4096"),
        ("MaxBurstLength", 4096, "511", "Reject"),
        ("DefaultTime2Wait", 2, "5", "5"),
        ("ErrorRecoveryLevel", 0, "2", "0"),
        ("X-com.example.key", 0, "1", "NotUnderstood"),
    ],
)
def test_result_functions(key, own, offer, answer):
    assert Negotiation({key: own}, is_target=True).receive([(key, offer)]) == [(key, answer)]
