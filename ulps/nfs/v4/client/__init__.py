"""The NFS version 4 client."""
