"""Our client on our server, with a script between them that plays a worse server or network."""

from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import trio

from tests.nfs.v4.client_tours import connect
from ulps.nfs.v4.wire import operations as ops
from ulps.nfs.v4.wire.compound import OPERATIONS, VERSION, Reply, compound_of
from ulps.rpc.client import RpcClient
from ulps.rpc.rdma_client import RdmaLink
from ulps.rpc.tcp import TcpLink

ANY = compound_of(*OPERATIONS.values())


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
        if procedure.version != VERSION:
            return await real_call(rpc, procedure, who, arguments, payload_size)
        # Through bytes both ways, so that the client's own codecs meet what a script makes.
        request, _ = ANY.arguments.decode(memoryview(procedure.arguments.to_bytes(arguments)))
        sized = replace(ANY, reply_size=procedure.reply_size)
        send = partial(real_call, rpc, sized, who, payload_size=payload_size)
        reply = await meddler.answer(request, send)
        return procedure.results.decode(memoryview(ANY.results.to_bytes(reply)))[0]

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
        number = request.operations[index][0]
        failure = number, (status, 0 if number == ops.SETATTR.number else None)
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
