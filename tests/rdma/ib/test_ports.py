"""Which UDP ports lead to a service, and the options of the sockets behind them."""

import errno
import math

import pytest
import trio

import rdma
from rdma.ib.cm import wire
from tests.rdma.pairs import DatagramEnd, End

HOST = "127.0.0.1"


async def test_one_services_port_does_not_lead_to_another(monkeypatch):
    async with rdma.open_device("roce") as near, rdma.open_device("roce") as far:
        public, private = [(await rdma.listen(far, HOST, 0)).address for _ in range(2)]
        request = wire.request
        monkeypatch.setattr(
            wire, "request", lambda **fields: request(**fields | {"destination": private})
        )
        with trio.fail_after(10), pytest.raises(ConnectionRefusedError):
            await rdma.connect(End(near).queue_pair, *public)


async def test_the_standard_port_is_no_services_own():
    async with rdma.open_device("roce") as device:
        with pytest.raises(OSError, match="RoCE itself uses that port"):
            await rdma.listen(device, HOST, 4791)


@pytest.mark.parametrize(
    ("name", "value"),
    [("buffer_size", 1 << 31), ("buffer_size", 1e6), ("handshake_timeout", math.nan)],
)
async def test_a_bad_option_is_refused_at_once(name, value):
    with pytest.raises(ValueError, match=name):
        async with rdma.open_device("roce", **{name: value}):
            pass


async def test_a_sender_is_heard_again_after_a_shortage_of_descriptors(monkeypatch):
    def refuse(_):
        raise OSError(errno.EMFILE, "Too many open files")

    async with rdma.open_device("roce") as device:
        sender, receiver = DatagramEnd(device), DatagramEnd(device)
        destination = await sender.queue_pair.resolve(*await receiver.queue_pair.bind(HOST, 0))
        receiver.queue_pair.post_receive(inbox := bytearray(4))
        with monkeypatch.context() as patch:
            patch.setattr("rdma.ib.roce.device.look_up_route", refuse)
            sender.queue_pair.post_send(b"lost", destination)
            while not device.counters():  # noqa: ASYNC110 - a drop raises no event
                await trio.sleep(0.01)
        sender.queue_pair.post_send(b"kept", destination)
        with trio.fail_after(10):
            await receiver.received()
        assert inbox == b"kept"
