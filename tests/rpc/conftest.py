"""A small RPC program, served by this process."""

from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, NamedTuple

import pytest
import trio

import rdma
from rdma.sockets import accept_tcp, address_of, close_socket, listen_tcp
from tests.support.transports import TRANSPORTS
from ulps.rpc import xdr
from ulps.rpc.client import open_rpc_client
from ulps.rpc.codec import WORD, Codec
from ulps.rpc.messages import NOTHING, Procedure
from ulps.rpc.rdma_client import connect_over_rdma
from ulps.rpc.rdma_server import serve_over_rdma
from ulps.rpc.service import Program, Service
from ulps.rpc.tcp import connect_over_tcp, serve_over_tcp

MIB = 1 << 20
PROGRAM = 0x20000001


class Parcel(NamedTuple):
    before: Annotated[bytes, xdr.Opaque(MIB)]
    payload: Annotated[bytes, xdr.Payload(MIB, copied=True)]
    after: xdr.U32


PARCEL = Codec(Parcel)
ECHO = Procedure(PROGRAM, 1, 1, PARCEL, PARCEL)
LONG_ECHO = Procedure(PROGRAM, 1, 1, PARCEL, PARCEL, reply_size=MIB)
GATED_ECHO = Procedure(PROGRAM, 1, 2, PARCEL, PARCEL)
GATED_COUNT = Procedure(PROGRAM, 1, 3, NOTHING, WORD, idempotent=False)
CRASH = Procedure(PROGRAM, 1, 4, NOTHING, NOTHING)
WHO = Procedure(PROGRAM, 1, 5, NOTHING, Codec(xdr.Array(xdr.U32, 32)))
GATED_OVERWRITE = Procedure(PROGRAM, 1, 6, NOTHING, WORD, overwrites=True)


class WatchedService(Service):
    def __init__(self, programs):
        super().__init__(programs, starts_inline=False)
        self.calls = trio.Semaphore(0)

    async def _answer(self, request, host):
        self.calls.release()
        return await super()._answer(request, host)


class EchoServer:
    def __init__(self):
        self.gate = trio.Event()
        self.arrivals = trio.Semaphore(0)
        self.count = 0
        self.connections = 0
        self.scopes = []
        handlers = {
            ECHO: self.echo,
            GATED_ECHO: self.gated_echo,
            GATED_COUNT: self.gated_count,
            GATED_OVERWRITE: self.gated_count,
            CRASH: self.crash,
            WHO: self.who,
        }
        self.service = WatchedService([Program(handlers, None)])

    async def echo(self, request, parcel):
        return parcel

    async def gated_echo(self, request, parcel):
        self.arrivals.release()
        await self.gate.wait()
        return parcel

    async def gated_count(self, request, _):
        self.count += 1
        with trio.CancelScope(shield=True):
            return await self.gated_echo(request, self.count)

    async def crash(self, request, _):
        raise KeyError("a bug")

    async def who(self, request, _):
        return [request.who.uid, request.who.gid, *request.who.groups]

    async def serve(self, accept, serve_one, task_status):
        async def connection(accepted):
            with trio.CancelScope() as scope:
                self.scopes.append(scope)
                await serve_one(accepted)

        async with trio.open_nursery() as self.nursery:
            task_status.started()
            try:
                while True:
                    self.nursery.start_soon(connection, await accept())
                    self.connections += 1
            finally:
                self.gate.set()

    def cut_connections(self):
        for scope in self.scopes:
            scope.cancel()

    def client(self, timeout=30, **options):
        return open_rpc_client(partial(self.connect, **options), "the test server", timeout)


@asynccontextmanager
async def echo_server(nursery, transport, **device_options):
    server = EchoServer()
    if transport == "tcp":
        listener = listen_tcp(rdma.Address("127.0.0.1", 0))
        server.address = address_of(listener.getsockname())
        server.connect = partial(connect_over_tcp, *server.address)
        serve_one = partial(serve_over_tcp, server.service, host="127.0.0.1", client=None)
        await nursery.start(server.serve, partial(accept_tcp, listener), serve_one)
        yield server
        server.nursery.cancel_scope.cancel()
        close_socket(listener)
        return
    async with rdma.open_device(transport, **device_options) as server.device:
        listener = await rdma.listen(server.device, "127.0.0.1", 0)
        server.address = listener.address
        server.connect = partial(connect_over_rdma, server.device, *server.address)
        serve_one = partial(serve_over_rdma, server.service, client=None)
        await nursery.start(server.serve, listener.next_request, serve_one)
        yield server
        server.nursery.cancel_scope.cancel()


RDMA_SETUPS = [
    pytest.param((name, {"remote_invalidation": on}), id=f"{name}{'' if on else '-no-invalidate'}")
    for name in TRANSPORTS
    if name != "tcp"
    for on in (True, False)
]


@pytest.fixture(params=[pytest.param(("tcp", {}), id="tcp"), *RDMA_SETUPS])
async def echo(request, nursery):
    async with echo_server(nursery, request.param[0], **request.param[1]) as server:
        yield server


@pytest.fixture(params=RDMA_SETUPS)
async def rdma_echo(request, nursery):
    async with echo_server(nursery, request.param[0], **request.param[1]) as server:
        yield server


@pytest.fixture
async def tcp_echo(nursery):
    async with echo_server(nursery, "tcp") as server:
        yield server
