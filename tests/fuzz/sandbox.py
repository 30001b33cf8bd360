"""A world with no network, threads, real time or chance, where a conversation can be replayed.

Whatever address an input makes the product dial, it gets one end of a socket pair.
"""

import errno
import itertools
import random
import secrets
import socket
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import trio
import trio.testing

from rdma import sockets
from rdma.software import memory
from tests.fuzz.inputs import PAUSE

HOST = "127.0.0.1"
PATIENCE = 3600
"""Simulated seconds, after which a scenario has hung."""

settle = trio.testing.wait_all_tasks_blocked


async def await_turn(message, pause):
    if message.flags & PAUSE:
        await trio.sleep(pause)
    await settle()


@contextmanager
def replaced(owner, **attributes):
    """Like `mock.patch.multiple`, which costs more than some scenarios do."""
    originals = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)


class PairedSocket(socket.socket):
    """One end of a socket pair, which passes for TCP."""

    def getsockname(self):
        return HOST, 700

    getpeername = getsockname

    def setsockopt(self, *arguments):
        pass

    def getsockopt(self, level, option, *size):
        return 1400 if option == socket.TCP_MAXSEG else 0

    def drain(self):
        data = b""
        with suppress(OSError):
            while piece := self.recv(1 << 16):
                data += piece
        return data

    def offer(self, data):
        """Returns whether the other end is still there."""
        try:
            self.send(data, socket.MSG_NOSIGNAL)
        except OSError:
            return False
        return True


@contextmanager
def socket_pair():
    pair = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    near, far = (PairedSocket(fileno=end.detach()) for end in pair)
    with near, far:
        near.setblocking(False)
        far.setblocking(False)
        yield near, far


def refusal():
    return OSError(errno.ECONNREFUSED, "Connection refused")


async def _refuse(source_port, address):
    raise refusal()


def _forbid(address):
    raise AssertionError(f"a socket for {address} would leave the sandbox")


class _NoNames:
    async def getaddrinfo(self, *arguments):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")


async def _without_thread(function, *arguments, **options):
    await trio.lowlevel.checkpoint()
    return function(*arguments)


def _counting():
    """Each caller counts from 1 by itself, so one end draws the same with or without the other."""
    counts = Counter()

    def count():
        caller = sys._getframe(2)
        place = caller.f_code, caller.f_lasti
        counts[place] += 1
        return counts[place]

    return {
        "randbits": lambda size: count() % (1 << size),
        "randbelow": lambda limit: count() % limit,
        "token_bytes": lambda size=32: count().to_bytes(size),
    }


def key_and_address(number):
    """Those of the `number`th region of a protection domain, from 1."""
    return number, number << 12


def _region_words():
    return (number << 32 | number for number in itertools.count(1))


def run_sandboxed(function, *arguments):
    async def main():
        trio.socket.set_custom_hostname_resolver(_NoNames())
        with trio.fail_after(PATIENCE):
            return await function(*arguments)

    with ExitStack() as stack:
        enter = stack.enter_context
        enter(replaced(secrets, **_counting()))
        enter(replaced(memory, _random_words=_region_words))
        enter(replaced(sockets, _connect_from=_refuse, _open_socket=_forbid))
        enter(replaced(trio.to_thread, run_sync=_without_thread))
        enter(replaced(trio.from_thread, check_cancelled=lambda: None))
        enter(replaced(trio._core._run, _ALLOW_DETERMINISTIC_SCHEDULING=True, _r=random.Random(0)))
        return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
