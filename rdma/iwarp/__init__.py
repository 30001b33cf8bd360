"""Software iWARP: MPA, DDP and RDMAP over a TCP socket."""
