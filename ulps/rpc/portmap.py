"""Asks rpcbind where a program listens (RFC 1833, section 3)."""

import socket
from typing import NamedTuple

from .client import RpcClient
from .codec import WORD, Codec
from .credentials import NOBODY
from .messages import Procedure
from .xdr import U32

PORT = 111


class Mapping(NamedTuple):
    program: U32
    version: U32
    protocol: U32
    port: U32


GETPORT = Procedure(100000, 2, 3, Codec(Mapping), WORD)


async def tcp_port_of(rpcbind: RpcClient, program: int, version: int) -> int | None:
    port = await rpcbind.call(GETPORT, NOBODY, Mapping(program, version, socket.IPPROTO_TCP, 0))
    return port if 0 < port <= 0xFFFF else None
