"""CHAP secrets that are kept in files."""

import codecs
import errno
import os
import re

from ..terminal import printable

MAX_SECRET_FILE = 4096


def read_secret(path: str | os.PathLike[str]) -> bytes:
    """The file's bytes, without a byte order mark, the end of its line or blank lines after it."""
    name = printable(os.fspath(path))
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_SECRET_FILE + 1)
    except OSError as error:
        cause = str(error.strerror).lower()
        message = f"cannot read the secret file {name}: {cause}; check its path and permissions"
        raise OSError(error.errno, message) from None
    if len(content) > MAX_SECRET_FILE:
        message = f"the secret file {name} is over {MAX_SECRET_FILE} bytes; keep only the secret"
        raise OSError(errno.EINVAL, message)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        message = f"the secret file {name} is in UTF-16; save it as UTF-8"
        raise OSError(errno.EINVAL, message)
    secret = re.sub(rb"[\r\n]\s*\Z", b"", content.removeprefix(codecs.BOM_UTF8))
    if not secret:
        raise OSError(errno.EINVAL, f"the secret file {name} is empty; write the secret in it")
    return secret
