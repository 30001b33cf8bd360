"""Records what a real client and server say, and plays messages to either of them.

A `Protocol` has both ends. On RDMA, the first message in each direction is the private data.
"""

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


def _as_it_is(message):
    return message


async def _feed(messages, prepare, deliver):
    for message in messages:
        await await_turn(message, PAUSE_SECONDS)
        if not deliver(prepare(message)):
            break
    await settle()


async def _feed_socket(protocol, messages, far, prepare=_as_it_is):
    def deliver(message):
        far.drain()
        return far.offer(message.body if message.flags & RAW else protocol.mend(message.body))

    await _feed(messages, prepare, deliver)
    far.close()


async def _feed_queue_pair(messages, queue_pair, prepare=_as_it_is):
    await _feed(messages, prepare, queue_pair.hear)
    queue_pair.close()


def _private_data(messages):
    return next(messages, Message(b"")).body[:196]


async def play_to_server(protocol, options, messages):
    """The server must finish with the connection once the peer has left."""
    messages = iter(messages)
    async with protocol.open_server(options) as server:
        prepare = getattr(server, "prepare", _as_it_is)
        if options & OVER_RDMA:
            async with PuppetDevice().running() as device, trio.open_nursery() as nursery:
                request = PuppetRequest(device, _private_data(messages))
                nursery.start_soon(server.serve_rdma, request)
                await settle()
                if request.queue_pair:
                    await _feed_queue_pair(messages, request.queue_pair, prepare)
        else:
            with socket_pair() as (near, far):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(server.serve_stream, near)
                    await _feed_socket(protocol, messages, far, prepare)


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
    """A client that connects again gets the messages that are left."""
    left = list(messages)
    messages = (left.pop(0) for _ in range(len(left)))

    def on_socket(nursery, far):
        if not left:
            raise refusal()
        nursery.start_soon(_feed_socket, protocol, messages, far)

    async def on_queue_pair(nursery, queue_pair, private_data):
        if not left:
            return None
        nursery.start_soon(_feed_queue_pair, messages, queue_pair)
        return _private_data(messages)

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
