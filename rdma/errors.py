"""What can go wrong. Local misuse raises `ValueError` or `TypeError`; the rest is here."""

import errno


class RdmaError(OSError):
    """A device, a link or a peer failed. `strerror` names the cause and, if known, the remedy."""


class RejectedError(RdmaError):
    """The listener turned the connection down."""

    def __init__(self, message: str, private_data: bytes = b"") -> None:
        super().__init__(errno.ECONNREFUSED, message)
        self.private_data = private_data


class PeerViolationError(RdmaError):
    """The peer broke the protocol, or reached for memory that it may not touch."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.EPROTO, message)


def rejected_by(peer: object, private_data: bytes) -> RejectedError:
    """Our own servers give their reason in the private data."""
    text = private_data.rstrip(b"\0").decode("latin-1")
    readable = text.strip() and text.isascii() and text.isprintable()
    reason = f': "{text}"' if readable else "; its log may say why"
    return RejectedError(f"{peer} rejected the RDMA connection{reason}", private_data)


def closed_meanwhile(peer: object) -> RdmaError:
    return RdmaError(errno.ECONNABORTED, f"the queue pair was closed while connecting to {peer}")
