"""A server that shows its pseudo-filesystem to all, but an export only to reserved ports."""

import pytest

from tests.nfs.v4.client_tours import connect
from ulps.nfs.errors import Status
from ulps.nfs.v4.wire import operations as ops


async def test_export_that_needs_a_reserved_port_is_explained(bench, meddler):
    async def refuse_the_name(request, send):
        reply = await send(request)
        assert reply.status == Status.NOENT
        results = [*reply.results[:-1], (ops.LOOKUP.number, (Status.PERM, None))]
        return reply._replace(status=Status.PERM, results=results)

    await bench.serve()
    meddler.on(ops.LOOKUP, refuse_the_name, times=2)
    with pytest.raises(PermissionError, match="insecure"):
        async with connect(f"nfs://{bench.address}/secure", version=4):
            pass
