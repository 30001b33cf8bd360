"""RoCEv2: the InfiniBand transport over ordinary UDP sockets."""
