"""The NFS version 4 server."""
