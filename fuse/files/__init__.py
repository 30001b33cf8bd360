"""Shows an NFS export as a tree of files."""
