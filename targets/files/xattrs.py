"""Operations on extended attributes. Only those of the `user.` namespace can be named."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ulps.nfs.errors import Status, error_for
from ulps.nfs.model import Change, Handle, XattrMode
from ulps.rpc.credentials import Credentials

from .. import linux
from .durability import Durability
from .identity import Identities
from .metadata import prepare_to_change
from .resolver import Resolver

_NAMESPACE = b"user."
_MAX_NAME = 255
_STATUSES: dict[int | None, Status] = {
    errno.ENODATA: Status.NOXATTR,
    errno.E2BIG: Status.XATTR2BIG,
    errno.ERANGE: Status.XATTR2BIG,
}


def keeps_xattrs(descriptor: int) -> bool:
    try:
        os.getxattr(descriptor, _NAMESPACE + b"ulps")
    except OSError as error:
        return error.errno != errno.EOPNOTSUPP
    return True


def _full_name(name: bytes) -> bytes:
    if not name or b"\0" in name:
        raise error_for(Status.INVAL)
    if len(_NAMESPACE + name) > _MAX_NAME:
        raise error_for(Status.NAMETOOLONG)
    return _NAMESPACE + name


class Xattrs:
    def __init__(self, resolver: Resolver, identities: Identities, durability: Durability) -> None:
        self._resolver, self._identities, self._durability = resolver, identities, durability

    @contextmanager
    def _acting_as(self, who: Credentials) -> Iterator[None]:
        try:
            with self._identities.acting_as(who):
                yield
        except OSError as error:
            if error.errno in _STATUSES:
                raise error_for(_STATUSES[error.errno]) from None
            raise

    def get(self, who: Credentials, handle: Handle, name: bytes) -> bytes:
        file, _ = self._resolver.find(handle)
        with self._acting_as(who):
            return os.getxattr(linux.path_of(file.pin), _full_name(name))

    def names(self, who: Credentials, handle: Handle) -> list[bytes]:
        file, _ = self._resolver.find(handle)
        with self._acting_as(who):
            linux.check_access(file.pin, os.R_OK)
            names = map(os.fsencode, os.listxattr(linux.path_of(file.pin)))
        return [name.removeprefix(_NAMESPACE) for name in names if name.startswith(_NAMESPACE)]

    def set(
        self, who: Credentials, handle: Handle, name: bytes, value: bytes, mode: XattrMode
    ) -> Change:
        name = _full_name(name)
        return self._change(who, handle, lambda path: os.setxattr(path, name, value, mode))

    def remove(self, who: Credentials, handle: Handle, name: bytes) -> Change:
        name = _full_name(name)
        return self._change(who, handle, lambda path: os.removexattr(path, name))

    def _change(self, who: Credentials, handle: Handle, action: Callable[[str], None]) -> Change:
        file, before = self._resolver.find(handle)
        prepare_to_change(file, before)
        with self._acting_as(who):
            action(linux.path_of(file.pin))
        change = self._resolver.change(file, before)
        self._durability.sync_inode(file, before)
        return change
