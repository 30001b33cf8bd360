"""NFS, both ends."""
