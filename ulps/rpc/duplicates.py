"""Replies to calls that must not run twice, kept so that no client can flush another's."""

from collections import OrderedDict

import trio

from .codec import Message

MAX_REMEMBERED = 16 << 20
MAX_REMEMBERED_PER_CONNECTION = 4 << 20
MAX_REMEMBERED_CALL_SIZE = 8 << 10
ENTRY_OVERHEAD = 1 << 10
"""The reply, and the bookkeeping."""
QUIET_HOST_SECONDS = 900.0
"""A host that has been quiet for this long gives way before any other."""


class Calls:
    """The remembered calls of a host or of a connection, the oldest first."""

    def __init__(self) -> None:
        self.entries: OrderedDict[bytes, RememberedReply] = OrderedDict()
        self.size = 0
        self.last_added = 0.0

    def oldest(self) -> "RememberedReply":
        return next(iter(self.entries.values()))


class RememberedReply:
    __slots__ = ("call", "connection", "host", "ready", "reply")

    def __init__(self, host: str, call: bytes, connection: Calls) -> None:
        self.host, self.call, self.connection = host, call, connection
        self.ready = trio.Event()
        self.reply = Message()


class DuplicateCache:
    """Found by host, as a client sends a call again on a new connection."""

    def __init__(self) -> None:
        self._hosts: OrderedDict[str, Calls] = OrderedDict()
        self._size = 0

    def find(self, host: str, call: bytes) -> RememberedReply | None:
        calls = self._hosts.get(host)
        return calls.entries.get(call) if calls else None

    def add(self, host: str, call: bytes, connection: Calls) -> RememberedReply:
        entry, size = RememberedReply(host, call, connection), len(call) + ENTRY_OVERHEAD
        now = trio.current_time()
        for calls in (connection, self._hosts.setdefault(host, Calls())):
            calls.entries[call] = entry
            calls.size += size
            calls.last_added = now
        self._hosts.move_to_end(host)
        self._size += size
        while connection.size > MAX_REMEMBERED_PER_CONNECTION:
            self.forget(connection.oldest())
        while self._size > MAX_REMEMBERED:
            loser = next(iter(self._hosts.values()))
            if now - loser.last_added < QUIET_HOST_SECONDS:
                loser = max(self._hosts.values(), key=lambda calls: calls.size)
            self.forget(loser.oldest())
        return entry

    def forget(self, entry: RememberedReply) -> None:
        if self.find(entry.host, entry.call) is not entry:
            return
        size = len(entry.call) + ENTRY_OVERHEAD
        for calls in (entry.connection, self._hosts[entry.host]):
            del calls.entries[entry.call]
            calls.size -= size
        self._size -= size
        if not self._hosts[entry.host].entries:
            del self._hosts[entry.host]
