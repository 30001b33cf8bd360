"""Mounts remote storage through FUSE."""
