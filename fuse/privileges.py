"""Tells the kernel that the server clears a written file's privileges.

Otherwise the kernel asks for the attribute `security.capability` before every write, which
doubles the requests on a mount that has extended attributes. The remedy is a flag in the answer to
INIT, and pyfuse3 has no way to set it. So that one exchange passes through our hands.
"""

import os
import socket
import struct
from contextlib import suppress

import pyfuse3
import trio

# From <linux/fuse.h>: where `flags` lies in fuse_init_in and fuse_init_out, after their headers.
_OFFERED_AT = 40 + 12
_ACCEPTED_AT = 16 + 12
_FLAGS = struct.Struct("=I")
_HANDLE_KILLPRIV_V2 = 1 << 28
_BUFFER_SIZE = 1 << 16  # the kernel refuses to fill a buffer of under 8 KiB


def fuse_descriptors() -> set[int]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # the listing's own
            if os.readlink(f"/proc/self/fd/{name}") == "/dev/fuse":
                found.add(int(name))
    return found


async def promise_to_clear_privileges(descriptor: int) -> None:
    """Answer the first request on libfuse's `descriptor`, before `pyfuse3.main` takes over."""
    ours, libfuses = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, libfuses, open(os.dup(descriptor), "r+b", buffering=0) as kernel:  # noqa: ASYNC230
        await trio.lowlevel.wait_readable(kernel)
        request = kernel.read(_BUFFER_SIZE)
        ours.send(request)
        os.dup2(libfuses.fileno(), descriptor, inheritable=False)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(pyfuse3.main)
                await trio.lowlevel.wait_readable(ours)
                nursery.cancel_scope.cancel()
        finally:
            trio.lowlevel.notify_closing(descriptor)
            os.dup2(kernel.fileno(), descriptor, inheritable=False)
        reply = bytearray(ours.recv(_BUFFER_SIZE))
        if len(reply) >= _ACCEPTED_AT + _FLAGS.size:  # a refusal is shorter
            [offered] = _FLAGS.unpack_from(request, _OFFERED_AT)
            [accepted] = _FLAGS.unpack_from(reply, _ACCEPTED_AT)
            _FLAGS.pack_into(reply, _ACCEPTED_AT, accepted | (offered & _HANDLE_KILLPRIV_V2))
        kernel.write(reply)
