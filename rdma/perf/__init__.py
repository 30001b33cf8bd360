"""The two ends of `ulps perf`."""
