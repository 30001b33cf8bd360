"""XDR, ONC RPC, and its RDMA and TCP transports."""
