"""A peer whose packets are well formed but make no sense ends, at worst, its own connection."""

import contextlib
import random

import pytest
import trio

import rdma
from rdma import Access
from rdma.ib import wire
from rdma.ib.cm import wire as cm
from rdma.ib.queue_pair import ReliableQueuePair, UnreliableQueuePair
from tests.rdma.ib.cabling import SERVER
from tests.rdma.ib.simulation import simulated_pair
from tests.rdma.ib.test_cm import check_nothing_is_left, connect, serve
from tests.rdma.pairs import EVERY_RIGHT, End, Guarded, exercise

MTU, SIZE = 256, 1024


def confused_train(generator, queue_pair, region):
    """Most fields are plausible, so that it gets past the first checks."""
    known = [
        opcode for opcode in wire.HEADER_SIZES if opcode & wire.SERVICE_MASK == queue_pair.service
    ]
    opcode, length = generator.choice(known), generator.choice([0, 0, 8, MTU, MTU])
    address = region.address + generator.choice([0, 8, SIZE - 8, SIZE])
    target = wire.RdmaHeader(address, region.key, generator.choice([0, length, 3 * MTU]))
    size = wire.HEADER_SIZES[opcode]
    headers = wire.RETH.build(target) if size >= wire.RETH.size else b""
    headers += generator.randbytes(size - len(headers))
    length *= generator.randint(1, 3) if opcode in wire.MIDDLES else 1
    psn = generator.randint(-2, 4) & wire.PSN_MASK
    return opcode, 2, queue_pair.number, psn, headers, b"x" * length, 0, length


@pytest.mark.parametrize("kind", [ReliableQueuePair, UnreliableQueuePair])
async def test_each_request_completes_once_and_no_other_memory_changes(autojump_clock, kind):
    for seed in range(150):
        generator = random.Random(seed)
        async with simulated_pair(kind=kind, mtu=MTU) as (peer, end):
            end.wire.loses = lambda packet: True
            memory, post = Guarded(bytes(SIZE)), end.queue_pair
            region = end.domain.register(memory.view, EVERY_RIGHT | Access.REMOTE_ATOMIC)
            post.post_receive(memory.view)
            for number in range(3):
                choice = generator.randrange(3) if kind is ReliableQueuePair else 0
                if choice == 0:
                    post.post_send(bytes(2 * MTU), context=number)
                elif choice == 1:
                    post.post_read(memory.view, 1, 0, context=number)
                else:
                    post.post_fetch_add(memory.view[:8], 1, 0, 1, context=number)
            for _ in range(12):
                peer.wire.send([confused_train(generator, post, region)], MTU)
                await trio.sleep(0.002)
            post.close()
            await post.wait_closed()
            assert [done.context for done in end.sends.poll()] == [0, 1, 2], seed
            assert len(end.receives.poll()) == 1, seed
            assert memory.holds(bytes(memory.view)), seed


@pytest.mark.parametrize("seed", range(4))
async def test_damaged_cm_messages_leave_nothing_behind(autojump_clock, devices, nursery, seed):
    generator, (near, far) = random.Random(seed), devices
    listener, ends = await rdma.listen(far, *SERVER), []

    async def accept():
        with contextlib.suppress(trio.ClosedResourceError):
            while True:
                request = await listener.next_request()
                ends.append(end := End(far))
                with contextlib.suppress(OSError):
                    await request.accept(end.queue_pair)

    nursery.start_soon(accept)
    for _ in range(15):
        ends.append(client := End(near))
        with contextlib.suppress(OSError):
            await rdma.connect(client.queue_pair, *SERVER)
        for device in devices:
            for original in device.mads()[-4:]:
                data = bytearray(original.data)
                data[generator.randrange(60)] = generator.randrange(256)
                attribute = generator.choice([original.attribute, *cm.LAYOUTS])
                damaged = original._replace(attribute=attribute, data=bytes(data))
                device.manager.mads.send(device.wire, damaged)
        await trio.sleep(0.01)
    listener.close()
    for end in ends:
        end.queue_pair.close()
    await check_nothing_is_left(devices)
    servers = await serve(far, nursery)
    await exercise(await connect(near), servers[-1], 1000)
