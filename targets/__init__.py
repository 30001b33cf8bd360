"""What is served, and the servers that serve it."""
