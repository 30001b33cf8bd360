"""A local directory behind the NFS server."""
