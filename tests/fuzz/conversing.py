"""Records what a real client and server say, and plays messages to either of them.

A `Protocol` has both ends. On RDMA, the first message in each direction is the private data.
"""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import trio

from rdma import registry, sockets
from rdma.nurseries import open_background_nursery
from tests.fuzz.inputs import RAW, Message
from tests.fuzz.puppet import PuppetDevice, PuppetRequest
from tests.fuzz.sandbox import await_turn, refusal, replaced, run_sandboxed, settle, socket_pair

PAUSE_SECONDS = 7
MAX_PRIVATE_DATA = 196
OVER_RDMA = 1
"""The lowest bit of the options."""


class Protocol(NamedTuple):
    open_server: Callable
    """Takes the options, and gives an object with `serve_stream` and `serve_rdma`.

    It may have `prepare`, which changes each message just before it is sent.
    """
    use_client: Callable
    """Takes the options and a `Steps`. Over RDMA, it names the device `puppet`."""
    cut: Callable = None
    """Makes messages of a TCP stream."""
    mend: Callable = None
    """Makes a message fit for a TCP stream."""
    errors: tuple = (OSError,)
    """What the client declares."""


class Steps:
    """`with steps:` lets a client go on after a declared error, unless it is being recorded."""

    def __init__(self, *errors):
        self._errors = errors

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        return isinstance(error, self._errors) and not isinstance(error, TimeoutError)


def _offer(protocol, far, message):
    far.drain()
    return far.offer(message.body if message.flags & RAW else protocol.mend(message.body))


def _private_data(message):
    return message.body[:MAX_PRIVATE_DATA]


async def play_to_server(protocol, options, messages):
    """The server must finish with the connection once the peer has left."""

    async def feed(messages, deliver, close):
        prepare = getattr(server, "prepare", lambda message: message)
        for message in messages:
            await await_turn(message, PAUSE_SECONDS)
            if not deliver(prepare(message)):
                break
        await settle()
        close()

    async with protocol.open_server(options) as server:
        if options & OVER_RDMA:
            first, *messages = messages or [Message(b"")]
            async with PuppetDevice().running() as device, trio.open_nursery() as nursery:
                request = PuppetRequest(device, _private_data(first))
                nursery.start_soon(server.serve_rdma, request)
                await settle()
                if queue_pair := request.queue_pair:
                    await feed(messages, queue_pair.hear, queue_pair.close)
        else:
            with socket_pair() as (near, far):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(server.serve_stream, near)
                    await feed(messages, partial(_offer, protocol, far), far.close)


@asynccontextmanager
async def _dialling(on_socket, on_queue_pair):
    """Whatever the client dials, these two answer."""

    async def connect(source_port, address):
        near, far = stack.enter_context(socket_pair())
        on_socket(nursery, far)
        return near

    def open_puppet():
        return PuppetDevice(partial(on_queue_pair, nursery)).running()

    with ExitStack() as stack:
        stack.enter_context(replaced(sockets, _connect_from=connect))
        stack.enter_context(replaced(registry, _openers={"puppet": open_puppet}))
        async with open_background_nursery() as nursery:
            yield


async def play_to_client(protocol, options, messages):
    """Each message goes to the client's newest connection. After the last, all of them close."""
    left, connections = deque(messages), []

    def add(nursery, deliver, close):
        if not connections:
            nursery.start_soon(feed)
        connections.append((deliver, close))

    async def feed():
        while connections:
            await (await_turn(left[0], PAUSE_SECONDS) if left else settle())
            deliver, close = connections[-1]
            if left and deliver(left[0]):
                left.popleft()
            else:
                connections.pop()
                close()

    def on_socket(nursery, far):
        if not left:
            raise refusal()
        add(nursery, partial(_offer, protocol, far), far.close)

    async def on_queue_pair(nursery, queue_pair, private_data):
        if not left:
            return None
        add(nursery, queue_pair.hear, queue_pair.close)
        return _private_data(left.popleft())

    async with _dialling(on_socket, on_queue_pair):
        with suppress(*protocol.errors):
            await protocol.use_client(options, Steps(*protocol.errors))


class Recording(NamedTuple):
    to_server: list[Message]
    to_client: list[Message]


def record(protocol, options):
    return run_sandboxed(_record, protocol, options)


def _shortened(message):
    """Memory that RDMA fills is zero unless a message says otherwise."""
    return message._replace(body=message.body.rstrip(b"\0")) if message.flags else message


async def _relay(source, sink, log):
    with suppress(trio.ClosedResourceError):
        while True:
            await trio.lowlevel.wait_readable(source)
            if not (data := source.drain()):
                return
            log += data
            sink.offer(data)


async def _record(protocol, options):
    streams, recording = (bytearray(), bytearray()), Recording([], [])

    def on_socket(nursery, far):
        served, relayed = stack.enter_context(socket_pair())
        nursery.start_soon(server.serve_stream, served)
        nursery.start_soon(_relay, far, relayed, streams[0])
        nursery.start_soon(_relay, relayed, far, streams[1])

    async def on_queue_pair(nursery, ours, private_data):
        request = PuppetRequest(ours.protection_domain.device, private_data)
        nursery.start_soon(server.serve_rdma, request)
        await request.answered.wait()
        theirs = request.queue_pair
        ours.peer, theirs.peer = theirs, ours
        theirs.heard, ours.heard = recording
        theirs.heard.append(Message(private_data))
        ours.heard.append(Message(request.answer))
        return request.answer

    with ExitStack() as stack:
        async with protocol.open_server(options) as server, _dialling(on_socket, on_queue_pair):
            await protocol.use_client(options, Steps())
    if options & OVER_RDMA:
        return Recording(*([*map(_shortened, messages)] for messages in recording))
    return Recording(*(list(protocol.cut(bytes(stream))) for stream in streams))
