"""Our speed beside the servers that people would run instead. See `python -m benchmarks -h`."""
