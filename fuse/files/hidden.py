"""Keeps a file that loses its name while it is open.

An NFS server need not know of our opens, and would delete it. So it gets a hidden name until the
last close: the "silly rename" of every NFS client.
"""

import errno
import logging
import secrets
from dataclasses import dataclass, field

import trio

from ulps.nfs.client import Client
from ulps.rpc.credentials import Credentials

from .inodes import Inode

log = logging.getLogger(__name__)


@dataclass(eq=False)
class HiddenName:
    who: Credentials
    directory: Inode
    name: bytes
    removed: trio.Event = field(default_factory=trio.Event)


class HiddenNames:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._prefix = b".nfs" + secrets.token_hex(6).encode()
        self._of_file: dict[Inode, list[HiddenName]] = {}
        self._leaving: set[HiddenName] = set()

    def is_ours(self, name: bytes) -> bool:
        return name.startswith(self._prefix)

    def count(self, file: Inode) -> int:
        return len(self._of_file.get(file, ()))

    async def hide(self, who: Credentials, file: Inode, directory: Inode, name: bytes) -> None:
        """Instead of removing `name`."""
        hidden = self._new(who, directory)
        await rename(self._client, who, directory, name, directory, hidden.name)
        self._of_file.setdefault(file, []).append(hidden)

    async def protect(self, who: Credentials, file: Inode, directory: Inode, name: bytes) -> bool:
        """Before `name` is replaced. Tell whether that name is still there.

        A link keeps the replacement atomic for other clients, where the server allows one.
        """
        hidden = self._new(who, directory)
        try:
            _, change = await self._client.link(who, file.handle, directory.handle, hidden.name)
        except OSError as error:
            if error.errno == errno.ESTALE:
                return True
            await self.hide(who, file, directory, name)
            return False
        directory.apply(change)
        self._of_file.setdefault(file, []).append(hidden)
        return True

    async def restore(self, file: Inode, name: bytes | None) -> None:
        """Undo `protect`, giving `name` back if it was taken."""
        if not (names := self._of_file.get(file)):
            return
        hidden = names.pop()
        if not names:
            del self._of_file[file]
        if name is None:
            await self.remove([hidden])
        else:
            await rename(
                self._client, hidden.who, hidden.directory, hidden.name, hidden.directory, name
            )

    def take(self, file: Inode) -> list[HiddenName]:
        """At the last close. The caller must `remove` them."""
        names = self._of_file.pop(file, [])
        self._leaving.update(names)
        return names

    async def remove(self, names: list[HiddenName]) -> None:
        try:
            for hidden in names:
                directory = hidden.directory
                try:
                    directory.apply(
                        await self._client.remove(hidden.who, directory.handle, hidden.name)
                    )
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ESTALE):
                        log.warning("cannot remove %s: %s", hidden.name.decode(), error.strerror)
                self._leaving.discard(hidden)
                hidden.removed.set()
        finally:
            # If this is interrupted, nobody may wait for the rest, which `remove_all` takes.
            for hidden in names:
                hidden.removed.set()

    async def remove_all(self) -> None:
        for file in list(self._of_file):
            self.take(file)
        await self.remove(list(self._leaving))

    async def vacate(self, who: Credentials, directory: Inode, parent: Inode) -> None:
        """Clear the way for removing `directory`: files that are still open move to `parent`."""
        for hidden in [hidden for names in self._of_file.values() for hidden in names]:
            if hidden.directory is directory and not hidden.removed.is_set():
                try:
                    await rename(self._client, who, directory, hidden.name, parent, hidden.name)
                except OSError:
                    continue  # the removal will say what is wrong
                hidden.who, hidden.directory = who, parent
                if hidden in self._leaving or hidden.removed.is_set():  # closed during the move
                    await self.remove([hidden])
        for hidden in list(self._leaving):
            if hidden.directory is directory:
                await hidden.removed.wait()

    def _new(self, who: Credentials, directory: Inode) -> HiddenName:
        return HiddenName(who, directory, self._prefix + secrets.token_hex(6).encode())


async def rename(
    client: Client, who: Credentials, source: Inode, name: bytes, target: Inode, new_name: bytes
) -> None:
    left, entered = await client.rename(who, source.handle, name, target.handle, new_name)
    source.apply(left)
    if target is not source:
        target.apply(entered)
