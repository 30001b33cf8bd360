"""The pump's failures."""

import socket

import pytest

from rdma.pump import Pump


async def test_failure_of_both_directions_at_once_is_one_bare_error():
    def fail():
        raise ConnectionResetError

    # trio runs each batch of tasks in a random order.
    for _ in range(20):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.send(b"x")
            with pytest.raises(ConnectionResetError):
                await Pump(ours, fail, fail).run()
