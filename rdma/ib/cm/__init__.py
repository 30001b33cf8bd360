"""The connection manager (InfiniBand Architecture, chapter 12), with IP addressing."""
