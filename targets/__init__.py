"""What is served, and the servers that serve it."""

from typing import TYPE_CHECKING

from .disks.memory_store import MemoryStore
from .disks.store import BackingStore
from .serving import Server, serve_directory

if TYPE_CHECKING:
    from .serving_disks import serve_disks
else:

    def __getattr__(name):
        """Serving files does not wait for iSCSI and SCSI to load."""
        if name != "serve_disks":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .serving_disks import serve_disks

        return serve_disks


__all__ = ["BackingStore", "MemoryStore", "Server", "serve_directory", "serve_disks"]
