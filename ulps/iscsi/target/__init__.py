"""The target's end of iSCSI, over TCP and iSER."""

from .server import IscsiServer

__all__ = ["IscsiServer"]
