"""Names the life of an image's write cache, so that an initiator can tell when it was lost.

The cache is the host's page cache. It outlives the server but not the host, so the epoch comes from
the boot ID. A file records the exceptions: a clean stop carries the epoch into the next boot, and a
failed flush ends it early.
"""

import hmac
import logging
import re
import secrets
from pathlib import Path

from ..state import sync_directory
from .reservation_file import replace_file

EPOCH_SIZE = 16

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_HEADER = b"ulps-cache-epoch 1\n"
_FORMAT = re.compile(_HEADER + rb"([0-9a-f]{32}) ([0-9a-f]{32})\n")
_FLUSHED = bytes(EPOCH_SIZE)
"""In place of a boot: nothing was left in the cache."""

_log = logging.getLogger(__name__)


def new_epoch() -> bytes:
    return secrets.token_bytes(EPOCH_SIZE)


class CacheEpoch:
    """Every method blocks. In doubt the epoch changes, which can fail a flush but hides no loss."""

    def __init__(self, path: Path, *, read_only: bool) -> None:
        self._path, self._boot = path, _this_boot()
        self.value, boot = self._load()
        if boot not in (self._boot, _FLUSHED):
            self.value = self._boot
        elif boot == _FLUSHED and not read_only and not self._save(self.value, self._boot):
            self.value = new_epoch()

    def note_clean_stop(self) -> None:
        self._save(self.value, _FLUSHED)

    def note_loss(self) -> None:
        """For the next run. This one fails every flush anyway."""
        self._save(new_epoch(), self._boot)

    def _load(self) -> tuple[bytes, bytes]:
        try:
            stored = _FORMAT.fullmatch(self._path.read_bytes())
        except FileNotFoundError:
            return self._boot, self._boot
        except OSError:
            stored = None
        if stored is None:
            return new_epoch(), _FLUSHED
        return bytes.fromhex(stored[1].decode()), bytes.fromhex(stored[2].decode())

    def _save(self, epoch: bytes, boot: bytes) -> bool:
        try:
            replace_file(self._path, _HEADER + f"{epoch.hex()} {boot.hex()}\n".encode())
            sync_directory(self._path.parent)
        except OSError as error:
            _log.warning("cannot write %r: %s; check its disk", str(self._path), error.strerror)
            return False
        return True


def _this_boot() -> bytes:
    try:
        return hmac.digest(_BOOT_ID.read_bytes(), b"ulps cache epoch", "sha256")[:EPOCH_SIZE]
    except OSError:
        return new_epoch()
