"""Send, Write and Read."""

import array

import pytest
import trio

from rdma import Access, Opcode, Status
from tests.rdma.pairs import EVERY_RIGHT, End, Guarded, exercise, fence, join, pattern, succeeded

MTUS = [256, 512, 1024, 2048, 4096]
SIZES = [0, 1, 2, 3, *(size for mtu in MTUS for size in (mtu - 1, mtu, mtu + 1, 3 * mtu + 3))]


async def test_sizes_around_every_mtu_arrive_exactly(pair):
    for size in [*SIZES, 65535, 65536, 3_000_001]:
        await exercise(*pair, size)


async def test_passive_end_may_speak_first(pair):
    client, server = pair
    await exercise(server, client, 100)


async def test_both_ends_flood_each_other_without_deadlock(pair):
    client, server = pair
    async with trio.open_nursery() as nursery:
        nursery.start_soon(exercise, client, server, 8_000_000)
        data, target = pattern(8_000_000), bytearray(8_000_000)
        region = client.domain.register(target, Access.REMOTE_WRITE)
        server.queue_pair.post_write(data, region.key, region.address, signaled=False)
    await fence(server, client)
    assert target == data


async def test_gather_and_scatter(pair):
    client, server = pair
    data = pattern(200_000)
    pieces = [data[:1], b"", bytearray(data[1:70_000]), memoryview(data)[70_000:]]
    inbox = [bytearray(3), bytearray(0), bytearray(99_997), bytearray(100_010)]
    sink = (bytearray(150_001), bytearray(49_999))
    region = server.domain.register(bytearray(len(data)), EVERY_RIGHT)
    server.queue_pair.post_receive(inbox)
    client.queue_pair.post_send(pieces, signaled=False)
    client.queue_pair.post_write(pieces, region.key, region.address, signaled=False)
    client.queue_pair.post_read(sink, region.key, region.address)
    assert (await server.received()).length == (await client.sent()).length == len(data)
    assert b"".join(inbox) == data + bytes(10)
    assert b"".join(sink) == data


async def test_lengths_count_bytes_whatever_the_item_size(pair):
    client, server = pair
    words, inbox = array.array("I", [1, 2, 3]), array.array("I", [0, 0, 0])
    server.queue_pair.post_receive(memoryview(inbox))
    client.queue_pair.post_send(memoryview(words))
    assert (await server.received()).length == 12
    assert inbox == words


async def test_access_at_an_offset_touches_only_its_range(pair):
    client, server = pair
    target, sink = Guarded(b"0123456789"), bytearray(4)
    region = server.domain.register(target.view, EVERY_RIGHT)
    client.queue_pair.post_write(b"abc", region.key, region.address + 7, signaled=False)
    client.queue_pair.post_read(sink, region.key, region.address + 5)
    await client.sent()
    assert target.holds(b"0123456abc")
    assert sink == b"56ab"


async def test_write_is_in_place_when_a_later_send_arrives(fabric, device):
    data, target, seen, arrived = pattern(2_000_000), bytearray(2_000_000), [], trio.Event()

    def look(completion):
        seen.append(target == data)
        arrived.set()

    client, server = await join(End(device), End(device, handler=look), fabric.host)
    region = server.domain.register(target, Access.REMOTE_WRITE)
    server.queue_pair.post_receive(bytearray(1))
    client.queue_pair.post_write(data, region.key, region.address)
    client.queue_pair.post_send(b"!")
    await arrived.wait()
    assert seen == [True]


async def test_queues_complete_in_order_and_only_when_signaled(fabric, device):
    client, server = await join(End(device, read_depth=2), End(device), fabric.host)
    data = pattern(100_000)
    region = server.domain.register(data, Access.REMOTE_READ)
    sinks = [bytearray(1000) for _ in range(100)]
    for index, sink in enumerate(sinks):
        server.queue_pair.post_receive(bytearray(1), context=index)
        client.queue_pair.post_read(sink, region.key, region.address + 1000 * index, context=index)
        client.queue_pair.post_send(b"x", context=index, signaled=index % 2 == 1)
    for index in range(100):
        for opcode in [Opcode.READ, Opcode.SEND][: 1 + index % 2]:
            completion = await client.sent()
            assert (completion.opcode, completion.context) == (opcode, index)
            assert completion.queue_pair is client.queue_pair
        assert (await server.received()).context == index
    assert b"".join(sinks) == data
    assert client.sends.poll() == []


async def test_solicited_flag_reaches_the_receiver(pair):
    client, server = pair
    for solicited in (True, False):
        server.queue_pair.post_receive(bytearray(1))
        client.queue_pair.post_send(b"x", solicited=solicited)
        completion = await server.received()
        assert (completion.solicited, completion.invalidated_key) == (solicited, None)


async def test_handlers_may_post_and_never_run_inside_a_post(fabric, device):
    posting, inside, finished, echoes = False, [], trio.Event(), []

    def bounce(completion):
        nonlocal posting
        inside.append(posting)
        if completion.status is Status.SUCCESS and completion.opcode is Opcode.RECEIVE:
            echoes.append(completion.context[0])
            if echoes[-1] == 200:
                finished.set()
                return
            posting = True
            completion.queue_pair.post_receive(completion.context, context=completion.context)
            completion.queue_pair.post_send(bytes([echoes[-1] + 1]))
            posting = False

    ends = End(device, handler=bounce), End(device, handler=bounce)
    for end in ends:
        inbox = bytearray(1)
        end.queue_pair.post_receive(inbox, context=inbox)
    client, _ = await join(*ends, fabric.host)
    client.queue_pair.post_send(b"\0")
    await finished.wait()
    assert echoes == list(range(201))
    assert not any(inside)


async def test_one_completion_queue_serves_both_work_queues(fabric, device):
    client = End(device)
    client.queue_pair = client.domain.create_queue_pair(client.sends)
    _, server = await join(client, End(device), fabric.host)
    client.queue_pair.post_receive(bytearray(1))
    server.queue_pair.post_send(b"x")
    assert succeeded(await client.sends.next()).opcode is Opcode.RECEIVE


async def test_misuse_is_refused_at_once_and_harms_nothing(pair):
    client, server = pair
    queue_pair = client.queue_pair
    with pytest.raises(TypeError):
        queue_pair.post_receive(b"read-only")
    with pytest.raises(TypeError):
        queue_pair.post_read([bytearray(1), b"read-only"], 1, 0)
    with pytest.raises(TypeError):
        queue_pair.post_send("text")
    with pytest.raises(TypeError):
        queue_pair.post_send(memoryview(b"scattered")[::2])
    with pytest.raises(TypeError):
        queue_pair.post_write(b"", 1.5, 0)
    with pytest.raises(TypeError):
        client.domain.register(b"read-only", Access.REMOTE_WRITE)
    for key, address in [(1 << 32, 0), (-1, 0), (1, 1 << 64), (1, -1)]:
        with pytest.raises(ValueError, match="bits"):
            queue_pair.post_write(b"", key, address)
    with pytest.raises(ValueError, match="bits"):
        queue_pair.post_send(b"", invalidate=1 << 32)
    await exercise(client, server, 10)


async def test_idle_queue_pair_takes_only_receives_and_only_to_its_depth(device):
    queue_pair = End(device, receive_depth=2).queue_pair
    with pytest.raises(ValueError, match="connected"):
        queue_pair.post_send(b"x")
    queue_pair.post_receive(bytearray(1))
    queue_pair.post_receive(bytearray(1))
    with pytest.raises(ValueError, match="receive_depth"):
        queue_pair.post_receive(bytearray(1))


async def test_send_before_its_receive_is_delivered_or_explained(pair):
    client, server = pair
    client.queue_pair.post_send(b"early")
    with trio.move_on_after(0.2):
        await server.queue_pair.wait_closed()
    inbox = bytearray(5)
    server.queue_pair.post_receive(inbox)
    if (await server.receives.next()).status is Status.SUCCESS:
        assert inbox == b"early"
    else:
        assert "no receive" in (await server.failure()).strerror
        assert "no receive" in (await client.failure()).strerror


async def test_send_longer_than_its_receive_fails_both_ends(pair):
    client, server = pair
    inbox = Guarded(bytes(10))
    server.queue_pair.post_receive(inbox.view)
    server.queue_pair.post_receive(bytearray(100))
    client.queue_pair.post_send(bytes(11))
    assert await server.failure()
    assert await client.failure()
    statuses = [completion.status for completion in server.receives.poll()]
    assert statuses == [Status.LOCAL_LENGTH_ERROR, Status.FLUSHED]
    assert inbox.holds(bytes(10))
