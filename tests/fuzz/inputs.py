"""What an input means: a scenario, its options, and the messages that a peer sends.

Messages are separated rather than counted, so that an insertion spoils only one of them.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

SEPARATOR = b"\xfe\xed\xfa\xce"
MAX_MESSAGES = 100

RAW, PAUSE, WRITE, RESPONSE = 1, 2, 4, 8
"""A message's flags: send it without mending lengths and checksums; let time pass first; it is an
RDMA Write; it answers an RDMA Read. The other four bits ask for padding."""


class Message(NamedTuple):
    body: bytes
    flags: int = 0


class Scenario(NamedTuple):
    play: Callable
    """Takes the options and the messages. It raises only for a fault in the product."""
    seeds: Callable[[], Iterable[tuple[int, list[Message]]]]


def encode(scenario, options, messages):
    parts = (bytes([message.flags]) + message.body for message in messages)
    return bytes([scenario, options]) + SEPARATOR.join(parts)


def decode(data):
    scenario, options = data[:2].ljust(2, b"\0")
    parts = filter(None, data[2:].split(SEPARATOR)[:MAX_MESSAGES])
    return scenario, options, [Message(part[1:] + _padding(part[0]), part[0]) for part in parts]


def _padding(flags):
    return bytes(1 << (flags >> 4) & ~1)


def messages_of(*bodies):
    return [body if isinstance(body, Message) else Message(body) for body in bodies]


def bits(options, count):
    return [bool(options >> index & 1) for index in range(count)]
