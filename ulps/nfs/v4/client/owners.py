"""Owners and groups, which cross the wire as numbers or as name@domain (RFC 8881, section 5.9)."""

import configparser
import functools
import grp
import os
import pwd
import socket
from collections.abc import Callable
from contextlib import suppress

from ....rpc.credentials import NOBODY

MAX_REMEMBERED = 4096
MAX_ID = 0xFFFFFFFF
IDMAPD_CONFIGURATION = "/etc/idmapd.conf"


def _local_domain() -> bytes:
    """The one that Linux would choose."""
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    with suppress(configparser.Error, UnicodeError):
        settings.read(IDMAPD_CONFIGURATION)
    domain = settings.get("General", "Domain", fallback=socket.gethostname().partition(".")[2])
    return os.fsencode(domain or "localdomain")


class Owners:
    def __init__(self) -> None:
        self.by_name = False
        """Whether the server has refused numbers."""
        self._domain: bytes | None = None
        remember = functools.lru_cache(MAX_REMEMBERED)
        self.uid_of = remember(lambda text: self._number(text, lambda n: pwd.getpwnam(n).pw_uid))
        self.gid_of = remember(lambda text: self._number(text, lambda n: grp.getgrnam(n).gr_gid))

    def user(self, uid: int, *, by_name: bool) -> bytes:
        return self._text(uid, lambda: pwd.getpwuid(uid).pw_name) if by_name else b"%d" % uid

    def group(self, gid: int, *, by_name: bool) -> bytes:
        return self._text(gid, lambda: grp.getgrgid(gid).gr_name) if by_name else b"%d" % gid

    def _number(self, text: bytes, look_up: Callable[[str], int]) -> int:
        if text.isdigit():
            return (
                int(text) if len(text) <= len(str(MAX_ID)) and int(text) <= MAX_ID else NOBODY.uid
            )
        name, at, domain = text.rpartition(b"@")
        try:
            number = look_up(os.fsdecode(name if at else text))
        except (KeyError, ValueError):
            return NOBODY.uid
        if at and self._domain is None:
            self._domain = domain
        return number

    def _text(self, number: int, look_up: Callable[[], str]) -> bytes:
        try:
            return b"%s@%s" % (os.fsencode(look_up()), self._domain or _local_domain())
        except (KeyError, OverflowError):
            return b"%d" % number
