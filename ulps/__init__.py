"""RDMA storage in user space."""
