"""Software iWARP: MPA (RFC 5044, 6581), DDP (RFC 5041) and RDMAP (RFC 5040) over a TCP socket."""
