"""NFS version 4 on the wire (RFC 7863)."""
