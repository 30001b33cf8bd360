"""Opens a client on an export."""

import errno
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import rdma

from ..buffers import keep_freed_memory
from ..rpc.client import Connector, ProgramUnavailableError, open_rpc_client
from ..rpc.credentials import Credentials
from ..rpc.rdma_client import connect_over_rdma
from ..rpc.tcp import connect_over_tcp
from .client import Client, Source
from .v3 import wire
from .v3.client import V3Client
from .v3.mount_client import find_root


@asynccontextmanager
async def open_client(source: Source) -> AsyncIterator[Client]:
    server = str(rdma.Address(source.host, source.port))
    who = Credentials.of_this_process()
    keep_freed_memory()
    async with AsyncExitStack() as stack:
        connect: Connector
        if source.device == "tcp":
            connect = partial(connect_over_tcp, source.host, source.port)
        else:
            name = rdma.choose_device(source.device, source.host)
            device = await stack.enter_async_context(rdma.open_device(name))
            connect = partial(connect_over_rdma, device, source.host, source.port)
        rpc = await stack.enter_async_context(open_rpc_client(connect, server, source.timeout))
        try:
            await rpc.call(wire.NULL, who, None)
        except ProgramUnavailableError as error:
            remedy = "enable version 3 there" if error.versions else "check the port and scheme"
            message = f"{server} does not serve NFS version 3; {remedy}"
            raise OSError(errno.EPROTONOSUPPORT, message) from None
        export_path, root = await find_root(rpc, source, who)
        client = V3Client(rpc, root, export_path, source.timeout)
        await client.learn_limits(who)
        yield client
