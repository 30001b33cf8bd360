"""Connection set-up, markers and frame sizes."""

import contextlib
import errno
import itertools
import random
import socket
from functools import partial

import pytest
import trio
import trio.testing

import rdma
from rdma.iwarp.listener import MAX_HANDSHAKES
from rdma.sockets import accept_tcp, address_of, connect_tcp, listen_tcp
from tests.rdma.iwarp.raw import (
    CRC,
    ENHANCED,
    MARKERS,
    READ_RESPONSE,
    REJECT,
    REPLY,
    REQUEST,
    SEND,
    WRITE,
    RawPeer,
    depths,
    mpa_frame,
    read_request,
    tagged,
    untagged,
)
from tests.rdma.pairs import End, exercise, iwarp_pair, pattern

# RFC 5044, figures 5 and 6
FIRST_FPDU = bytes.fromhex("00000000 002a4143 00000000 00000000 00000001 00000000") + (
    bytes(24) + bytes.fromhex("52239983")
)
SECOND_FPDU = bytes.fromhex("002a4143 00000000 00000000 00000002 00000000 00000014") + (
    bytes(24) + bytes.fromhex("84925898")
)
CUTS = [1, 2, 3, 7, 19, 511, 1461, 9973, 30011]
OPTIONS = [
    {},
    {"crc": False},
    {"markers": True},
    {"markers": True, "crc": False, "max_fpdu": 700},
    {"mpa_revision": 1, "max_fpdu": 140},
    {"peer_to_peer": False, "max_fpdu": 1280},
]


def enhanced(key, inbound_word, outbound_word, flags=CRC):
    return mpa_frame(key, flags | ENHANCED, 2, depths(inbound_word, outbound_word))


@pytest.mark.parametrize(("ours", "theirs"), list(itertools.product(OPTIONS, repeat=2)), ids=str)
async def test_any_two_configurations_work_together(ours, theirs):
    async with iwarp_pair(ours, theirs) as (client, server):
        for size in (0, 1, 509, 70_001):
            await exercise(client, server, size)
            await exercise(server, client, size)


@pytest.mark.parametrize("options", [{"max_fpdu": 256}, {"markers": True}], ids=str)
async def test_every_size_across_a_frame_and_a_marker_boundary(loop, options):
    async with iwarp_pair(options, options) as ends:
        for size in [*range(225, 245), *range(460, 520)]:
            await exercise(*ends, size)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, enhanced(REQUEST, 0x8000 | 16, 0x8000 | 24)),
        ({"peer_to_peer": False, "crc": False}, enhanced(REQUEST, 16, 24, flags=0)),
        ({"mpa_revision": 1, "markers": True}, mpa_frame(REQUEST, MARKERS | CRC)),
    ],
)
async def test_request_offers_a_power_of_two_of_inbound_reads(device, raw, expected):
    _, request, outcome = await raw.answer(End(device, read_depth=24), mpa_frame(REPLY))
    assert (request, outcome) == (expected, b"")


@pytest.mark.parametrize(
    ("options", "asked", "expected"),
    [
        ({}, mpa_frame(REQUEST, 0), mpa_frame(REPLY, CRC)),
        ({"crc": False}, mpa_frame(REQUEST, 0), mpa_frame(REPLY, 0)),
        ({"crc": False}, mpa_frame(REQUEST, CRC), mpa_frame(REPLY, CRC)),
        ({}, mpa_frame(REQUEST, CRC, 2), mpa_frame(REPLY, CRC, 2)),
        ({}, enhanced(REQUEST, 128, 0, flags=0), enhanced(REPLY, 16, 16)),
        ({}, enhanced(REQUEST, 3, 3), enhanced(REPLY, 16, 3)),
        ({}, enhanced(REQUEST, 0x3FFF, 0x3FFF), enhanced(REPLY, 0x3FFF, 0x3FFF)),
    ],
)
async def test_reply_follows_the_request(raw, asked, expected):
    _, _, reply = await raw.connect(asked)
    assert reply == expected


@pytest.mark.parametrize(
    ("offer", "choice", "signal", "response"),
    [
        ((0xC004, 0xC004), (0x8010, 0x8004), tagged(WRITE, 0, 0), None),
        (
            (0xC004, 0x4004),
            (0x8010, 0x4004),
            read_request(1, 0, 0, 0),
            tagged(READ_RESPONSE, 77, 0),
        ),
        ((0xC004, 0x0004), (0xC010, 0x0004), untagged(SEND, 0, 1), None),
        ((0x0004, 0x0004), (0x0010, 0x0004), tagged(WRITE, 0, 0), None),
    ],
    ids=["write", "read", "send", "client-server"],
)
async def test_responder_is_silent_until_the_first_fpdu(raw, offer, choice, signal, response):
    peer, end, reply = await raw.connect(enhanced(REQUEST, *offer))
    assert reply == enhanced(REPLY, *choice)
    end.queue_pair.post_send(b"first")
    await trio.testing.wait_all_tasks_blocked()
    assert not peer.stream.socket.is_readable()
    await peer.send(signal)
    expected = untagged(SEND, 0, 1, b"first") + (response or b"")
    assert await peer.read(len(expected)) == expected
    assert end.receives.poll() == []
    assert end.queue_pair.error is None


async def test_initiator_nudges_a_responder_that_stays_quiet(device, raw):
    end = End(device)
    peer, _, _ = await raw.answer(end, enhanced(REPLY, 4, 4))
    end.queue_pair.post_send(b"hello")
    expected = untagged(SEND, 0, 1, b"hello") + tagged(WRITE, 0, 0)
    assert await peer.read(len(expected)) == expected


@pytest.mark.parametrize(("words", "code"), [((0x8004, 0x4004), 7), ((4, 1000), 6)])
async def test_reply_that_cannot_be_honoured_is_terminated(device, raw, words, code):
    peer, _, error = await raw.answer(End(device), enhanced(REPLY, *words), hang_up=True)
    assert error.errno == errno.EPROTO
    assert await peer.read_until_terminate() == ((2, 0, code), [])


async def test_reads_keep_to_the_peers_depth(device, raw):
    end = End(device)
    peer, _, _ = await raw.answer(end, enhanced(REPLY, 2, 2))
    for _ in range(3):
        end.queue_pair.post_read(bytearray(1), 5, 0)
    await peer.send(read_request(1, 0, 0, 0))
    first, _, response = [await peer.read_ulpdu() for _ in range(3)]
    assert response[1] & 15 == READ_RESPONSE  # the waiting Read neither left nor held this up
    await peer.send(tagged(READ_RESPONSE, int.from_bytes(first[18:22]), 0, b"x"))
    assert int.from_bytes((await peer.read_ulpdu())[10:14]) == 3


async def test_read_without_any_depth_fails_rather_than_hangs(raw):
    _, end, _ = await raw.connect(enhanced(REQUEST, 0, 0))
    end.queue_pair.post_read(bytearray(1), 5, 0)
    assert "read_depth" in (await end.failure()).strerror


@pytest.mark.parametrize("options", [{"handshake_timeout": 0.5}])
@pytest.mark.parametrize(
    ("reply", "hang_up", "code", "words"),
    [
        (b"SSH-", False, errno.EPROTO, "another protocol.*serves RDMA"),
        (b"", True, errno.ECONNRESET, "closed the connection.*serves RDMA"),
        (b"", False, errno.ETIMEDOUT, "silent for 0.5 s.*serves RDMA"),
        (mpa_frame(REQUEST), False, errno.EPROTO, "another protocol"),
        (mpa_frame(REPLY, revision=3), False, errno.EPROTO, "revision 3"),
        (mpa_frame(REPLY, private=bytes(513)), False, errno.EPROTO, "513 bytes"),
        (mpa_frame(REPLY, ENHANCED, 2, b"x"), False, errno.EPROTO, "read depths"),
        (mpa_frame(REPLY, REJECT | ENHANCED, 2), False, errno.ECONNREFUSED, "rejected"),
        (mpa_frame(REPLY, REJECT, 1, b"too busy"), False, errno.ECONNREFUSED, ': "too busy"$'),
        (mpa_frame(REPLY, REJECT, 1, b"a\x1b[2J"), False, errno.ECONNREFUSED, "may say why$"),
        (mpa_frame(REPLY, REJECT, 1, b"\xf6\xab"), False, errno.ECONNREFUSED, "may say why$"),
    ],
)
async def test_peer_that_is_not_iwarp_is_explained(device, raw, reply, hang_up, code, words):
    end = End(device)
    _, _, error = await raw.answer(end, reply, hang_up=hang_up)
    with pytest.raises(rdma.RdmaError, match=words):
        raise error
    assert error.errno == code
    assert await end.failure() is error


async def test_cancelling_a_connect_that_is_terminating_spares_the_device(device, raw):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener, trio.open_nursery() as nursery:
        nursery.start_soon(rdma.connect, End(device).queue_pair, *listener.socket.getsockname())
        peer = RawPeer(await listener.accept())
        await peer.read_mpa_frame()
        await peer.send(mpa_frame(REPLY, CRC | ENHANCED, 2, depths(1, 1000)))
        await peer.read_until_terminate()
        nursery.cancel_scope.cancel()
    async with peer.stream:
        _, end, _ = await raw.connect()
        assert end.queue_pair.state is rdma.QueuePairState.CONNECTED


async def test_idle_and_garbage_connections_do_not_hold_up_a_listener(device, raw):
    async with await rdma.listen(device, "127.0.0.1", 0) as listener:
        idlers = [await raw.dial(listener) for _ in range(MAX_HANDSHAKES + 1)]
        assert await idlers[0].stream.receive_some() == b""
        await idlers[-1].send(b"GET")
        assert await idlers[-1].stream.receive_some() == b""
        await (await raw.dial(listener)).send(mpa_frame(REQUEST, private=b"me"))
        assert (await listener.next_request()).private_data == b"me"


async def test_established_sockets_become_queue_pairs(device):
    client, server = End(device), End(device)
    with listen_tcp(rdma.Address("127.0.0.1", 0)) as listener:
        near = await connect_tcp(address_of(listener.getsockname()))
        far = await accept_tcp(listener)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(device.connect_over_socket, client.queue_pair, near)
        await trio.lowlevel.wait_readable(far)
        assert far.recv(len(device.greeting), socket.MSG_PEEK) == device.greeting
        await (await device.request_from_socket(far)).accept(server.queue_pair)
    await exercise(client, server, 1000)


@pytest.mark.parametrize("options", [{"peer_to_peer": False}])
@pytest.mark.parametrize(("sizes", "expected"), [([24], FIRST_FPDU), ([464, 24], SECOND_FPDU)])
async def test_markers_match_the_rfcs_examples(device, raw, sizes, expected):
    end = End(device)
    peer, _, _ = await raw.answer(end, mpa_frame(REPLY, MARKERS | CRC))
    for size in sizes:
        end.queue_pair.post_send(bytes(size))
    await peer.read(492 * (len(sizes) - 1))
    assert await peer.read(len(expected)) == expected


@pytest.mark.parametrize("options", [{"markers": True}])
async def test_rfcs_marked_fpdu_is_received(raw):
    peer, end, _ = await raw.connect()
    inbox = bytearray(b"x" * 25)
    end.queue_pair.post_receive(inbox)
    await peer.send(FIRST_FPDU)
    assert (await end.received()).length == 24
    assert inbox == bytes(24) + b"x"


@pytest.mark.parametrize("options", [{"markers": True, "crc": False}])
async def test_wrong_marker_ends_the_connection(raw):
    peer, end, _ = await raw.connect(mpa_frame(REQUEST, 0))
    await peer.send(b"\0\0\0\x04" + FIRST_FPDU[4:])
    assert "marker" in (await end.failure()).strerror


@pytest.mark.parametrize(
    ("options", "largest"), [({"max_fpdu": 1240}, 1240), ({"max_fpdu": 1 << 20}, 64776)]
)
async def test_sender_fills_but_never_exceeds_its_cap(raw, largest):
    peer, end, _ = await raw.connect()
    await peer.send(tagged(WRITE, 0, 0))
    data, ulpdus = pattern(1 << 20), []
    end.queue_pair.post_write(data, 5, 0)
    while not (ulpdus and ulpdus[-1][0] & 0x40):
        ulpdus.append(await peer.read_ulpdu())
    assert max(len(ulpdu) + -(len(ulpdu) + 2) % 4 + 6 for ulpdu in ulpdus) == largest
    assert b"".join(ulpdu[14:] for ulpdu in ulpdus) == data


async def test_frames_fit_the_tcp_segment_size_by_default(device, raw):
    async with await rdma.listen(device, "127.0.0.1", 0) as listener:
        with trio.socket.socket() as narrow:
            narrow.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1240)
            await narrow.connect(listener.address)
            peer, end = RawPeer(trio.SocketStream(narrow)), End(device)
            await peer.send(mpa_frame(REQUEST))
            await (await listener.next_request()).accept(end.queue_pair)
            await peer.read_mpa_frame()
            await peer.send(tagged(WRITE, 0, 0))
            end.queue_pair.post_write(bytes(5000), 5, 0)
            assert 1200 < len(await peer.read_ulpdu()) + 6 <= 1240


@pytest.mark.parametrize(
    "options", [{"max_fpdu": 65535}, {"max_fpdu": 1240}, {"markers": True}], ids=str
)
async def test_receiver_copes_with_any_cut_of_the_stream(loop, options, nursery):
    async def forward(source, sink, cuts):
        with contextlib.suppress(trio.BrokenResourceError):  # either end may reset as it leaves
            while data := await source.receive_some(cuts.choice(CUTS)):
                await sink.send_all(data)

    async def relay(port):
        async def handle(near):
            far = await trio.open_tcp_stream("127.0.0.1", port)
            async with far, trio.open_nursery() as directions:
                directions.start_soon(forward, near, far, random.Random(1))
                directions.start_soon(forward, far, near, random.Random(2))

        [listener] = await nursery.start(partial(trio.serve_tcp, handle, 0, host="127.0.0.1"))
        return listener.socket.getsockname()[1]

    async with iwarp_pair(options, options, via=relay) as ends:
        await exercise(*ends, 1 << 20)


@pytest.mark.parametrize(
    "options", [{"mpa_revision": 3}, {"max_fpdu": 10}, {"handshake_timeout": 0}]
)
def test_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        rdma.open_device("iwarp", **options)
