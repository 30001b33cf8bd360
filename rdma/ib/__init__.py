"""The InfiniBand transport and its management services, over any link."""
