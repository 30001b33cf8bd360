"""What is particular to TCP or to iSER."""

import pytest

from ulps.iscsi import pdus
from ulps.iser import wire

from . import scripted
from .scripted import NOTHING, READ, SENSE, WRITE, on_rdma, on_tcp, open_bench, pattern

bench = scripted.bench

DIGESTS = {"HeaderDigest": "CRC32C", "DataDigest": "CRC32C"}


@on_tcp
@pytest.mark.parametrize("keys", [DIGESTS, {"HeaderDigest": "CRC32C"}, {"DataDigest": "CRC32C"}])
async def test_digests(bench, keys):
    script, data = await bench.session(keys), pattern(70_001)
    assert script.agreed.items() >= keys.items()
    await script.ping(b"odd")
    await script.run(WRITE, len(data), out=data, sent=40_001)
    assert bench.device.written == [data]
    assert (await script.run(READ, len(data)))[1] == data


@on_tcp
@pytest.mark.parametrize(("at", "part"), [(20, "header"), (60, "data")])
async def test_wrong_digest_ends_the_connection(bench, caplog, at, part):
    script = await bench.session(DIGESTS)
    command = pdus.ScsiCommand(writes=True, expected_length=512, cmd_sn=script.cmd_sn)
    raw = bytearray(script.wire.encode(command, bytes(512)))
    raw[at] ^= 1
    await script.wire.send_raw(raw)
    await script.expect_end()
    assert f"{part} digest is wrong" in caplog.text
    assert 0 not in bench.device.events


@on_tcp
async def test_segments_and_bursts_keep_to_their_limits(bench):
    script = await bench.session({"MaxRecvDataSegmentLength": 600, "MaxBurstLength": 1024})
    await script.start(READ, 1500)
    pieces = [await script.receive() for _ in range(3)]
    assert [(h.data_sn, h.offset, len(data), h.final, h.has_status) for h, data in pieces] == [
        (0, 0, 600, False, False),
        (1, 600, 424, True, False),
        (2, 1024, 476, True, True),
    ]
    tag = await script.start(WRITE, 1500, out=pattern(1500))
    for number, start, end in [(0, 0, 1024), (1, 1024, 1500)]:
        request, _ = await script.receive()
        assert (request.r2t_sn, request.offset, request.length) == (number, start, end - start)
        await script.send_data(tag, pattern(1500), start, end, request.transfer_tag)
    assert (await script.receive())[0].exp_data_sn == 2


@pytest.mark.parametrize("logged_in", [False, True])
@pytest.mark.parametrize("raw", [b"\xff" * 48, b"\x10" + bytes(32) + b"\xff" * 43])
async def test_garbage_ends_only_its_connection(bench, caplog, logged_in, raw):
    bystander, script = await bench.session(isid=b"ISID-2"), await bench.connect()
    if logged_in:
        await script.log_in()
    await script.wire.send_raw(raw if script.is_rdma else raw[-48:].replace(b"\0", b"\xff"))
    await script.expect_end()
    assert "it is not i" in caplog.text
    await bystander.ping()


async def test_bug_outside_a_command_ends_only_its_connection(transport, caplog):
    async with open_bench(transport) as bench:
        bystander, script = await bench.session(isid=b"ISID-2"), await bench.session()
        bench.device.has_lun = None
        await script.ask(pdus.TaskFunction.LOGICAL_UNIT_RESET)
        await script.expect_end()
        await bystander.ping()
    assert "internal error" in caplog.text


@on_rdma
@pytest.mark.parametrize(("offered", "agreed"), [(1, 1), (500, 16)])
async def test_hello_is_answered(bench, offered, agreed):
    script, data = await bench.session({"iSERHelloRequired": "Yes"}), pattern(50_000)
    await script.wire.send_raw(wire.HELLO.build(wire.Hello(read_depth=offered)))
    reply = wire.HELLO_REPLY.parse(await script.wire.receive_raw())
    assert reply == wire.HelloReply(read_depth=agreed)
    for _ in range(20):
        await script.start(WRITE, len(data), out=data)
    for _ in range(20):
        await script.status()
    assert bench.device.written == [data] * 20


@on_rdma
async def test_hello_of_another_version_is_rejected(bench):
    script = await bench.session()
    await script.wire.send_raw(wire.HELLO.build(wire.Hello(max_version=12, min_version=11)))
    assert wire.HELLO_REPLY.parse(await script.wire.receive_raw()).rejected
    await script.expect_end()


@on_rdma
@pytest.mark.parametrize(
    ("capable", "private_data", "used"),
    [
        (True, b"\x80\0\0\0", True),
        (True, b"\xc0\0\0\0", False),
        (True, b"", False),
        (False, b"\x80\0\0\0", False),
    ],
)
async def test_remote_invalidation_needs_both_ends(transport, capable, private_data, used):
    if transport == "roce" and not private_data:
        used = True  # InfiniBand pads private data with zeros, and a clear bit means "supported".
    async with open_bench(transport, remote_invalidation=capable) as bench:
        script = await bench.session(private_data=private_data)
        assert script.wire.answer[:4] == (b"\x80\0\0\0" if used else b"\xc0\0\0\0")
        for operation, out in [(READ, b""), (WRITE, bytes(512))]:
            await script.run(operation, 512, out=out)
            assert script.wire.invalidated == (script.key if used else None)
        await script.run(NOTHING)
        assert script.wire.invalidated is None


@on_rdma
async def test_sense_fits_the_receive_buffers_of_linux(bench):
    _, sense = await (await bench.session()).run(SENSE, 252)
    assert sense == b"\0\x7e" + pattern(126)


@on_rdma
@pytest.mark.parametrize("operation", [READ, WRITE])
@pytest.mark.parametrize(
    "control",
    [
        wire.Control(),
        wire.Control(1, True, True, 5, 0, 5, 0),
        wire.Control(1, True, True, 5, 2**64 - 1, 5, 2**64 - 1),
    ],
    ids=["none", "wrong key", "wrapping address"],
)
async def test_unusable_buffer_ends_the_connection(bench, operation, control):
    script = await bench.session()
    command = pdus.ScsiCommand(
        reads=operation == READ,
        writes=operation == WRITE,
        expected_length=512,
        cmd_sn=script.cmd_sn,
        cdb=bytes([operation]) + (512).to_bytes(15),
    )
    await script.send(command, b"", control)
    await script.expect_end()
    await bench.session()
    assert bench.device.written == []
