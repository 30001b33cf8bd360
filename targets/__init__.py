"""What is served, and the servers that serve it."""

from .serving import Server, serve_directory

__all__ = ["Server", "serve_directory"]
