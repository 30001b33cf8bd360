"""Our client on our server, with a script between them that plays a worse server or network."""

from contextlib import asynccontextmanager
from functools import partial

import trio

from tests.nfs.v4.client_tours import connect
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.compound import VERSION, Call, Reply
from ulps.rpc.client import RpcClient
from ulps.rpc.rdma_client import RdmaLink
from ulps.rpc.tcp import TcpLink


class Meddler:
    def __init__(self):
        self.requests = []
        """The operations of each COMPOUND, as a dictionary from number to arguments."""
        self.link = None
        self._scripts = []

    def on(self, operation, script, times=1):
        """`await script(request, send)` answers requests with `operation`. `send` is the server."""
        self._scripts += [(operation.number, script)] * times

    def sent(self, operation):
        return [request for request in self.requests if operation.number in request]

    async def answer(self, request, send):
        self.requests.append(operations := dict(request.operations))
        for entry in self._scripts:
            if entry[0] in operations:
                self._scripts.remove(entry)
                return await entry[1](request, send)
        return await send(request)


def install_meddler(monkeypatch):
    meddler, real_call = Meddler(), RpcClient.call

    async def call(rpc, procedure, who, arguments, payload_size=0):
        send = partial(real_call, rpc, procedure, who, payload_size=payload_size)
        if procedure.version != VERSION:
            return await send(arguments)
        return await meddler.answer(Call(*arguments), send)

    def noting(real_submit):
        def submit(link, call):
            meddler.link = link
            real_submit(link, call)

        return submit

    monkeypatch.setattr(RpcClient, "call", call)
    for kind in (TcpLink, RdmaLink):
        monkeypatch.setattr(kind, "submit", noting(kind.submit))
    return meddler


def refuse(status):
    """Fail the first operation, unknown to the server."""

    async def script(request, send):
        await trio.lowlevel.checkpoint()
        return Reply(status, b"", [(request.operations[0][0], (status, None))])

    return script


def fail_at(index, status):
    """Let the server run the operations before `index`, and fail that one."""

    async def script(request, send):
        reply = await send(request._replace(operations=request.operations[:index]))
        failure = request.operations[index][0], (status, None)
        return Reply(status, b"", [*reply.results, failure])

    return script


def alter(operation, change):
    """Pass the results of `operation` through `change`."""

    async def script(request, send):
        reply = await send(request)
        results = [
            (
                number,
                (status, change(value) if (number, status) == (operation.number, 0) else value),
            )
            for number, (status, value) in reply.results
        ]
        return reply._replace(results=results)

    return script


def terms(**changes):
    return alter(ops.CREATE_SESSION, lambda made: made._replace(fore=made.fore._replace(**changes)))


@asynccontextmanager
async def client_of(bench, version="4.2", **options):
    if bench.address.endswith(":0"):
        await bench.serve()
    async with connect(f"nfs://{bench.address}/", version=version, **options) as client:
        yield client
