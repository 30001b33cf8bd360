"""Make a call that is too long to go inline: python -m tests.peers.long_call PORT

No NFSv3 call outgrows our own inline limit, so this client offers the smallest one allowed.
"""

import sys
from functools import partial

import trio

import rdma
from ulps.nfs.client import Source
from ulps.nfs.v3.client import V3Client
from ulps.nfs.v3.mount_client import find_root
from ulps.rpc.client import open_rpc_client
from ulps.rpc.credentials import Credentials
from ulps.rpc.rdma_client import connect_over_rdma

TARGET = "long/call/" * 300


async def main(port):
    source = Source(host="127.0.0.1", port=port, path=b"/", device="iwarp")
    who = Credentials.of_this_process()
    async with rdma.open_device(source.device) as device:
        connect = partial(connect_over_rdma, device, source.host, port, inline_size=1024)
        async with open_rpc_client(connect, source.host, source.timeout) as rpc:
            path, root = await find_root(rpc, source, who)
            client = V3Client(rpc, root, path, source.timeout)
            await client.symlink(who, root, b"long call", TARGET.encode())


if __name__ == "__main__":
    trio.run(main, int(sys.argv[1]))
