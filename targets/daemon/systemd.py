"""The readiness protocol of sd_notify(3)."""

import logging
import os
import re
import socket

from ulps.terminal import printable

logger = logging.getLogger(__name__)


def notify(**fields: object) -> None:
    """Tell the service manager, if there is one."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    message = "\n".join(printable(f"{name}={value}") for name, value in fields.items())
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
            sender.sendto(message.encode(), re.sub("^@", "\0", address))
    except OSError as error:
        logger.warning("cannot notify systemd at %r: %s", address, error.strerror or error)
