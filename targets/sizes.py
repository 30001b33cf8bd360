"""Sizes as people write them."""

import errno
import re
from fractions import Fraction

_SIZE = re.compile(r"(?i)([0-9]{1,20}(?:\.[0-9]{1,9})?)\s*(?a:([KMGTP])(?:iB)?|B)?")
_MAX_SIZE = (1 << 63) - 1


def parse_size(size: int | str) -> int:
    """`1G` and `1GiB` are 2**30. `1GB` is refused, as tools disagree on it."""
    if match := _SIZE.fullmatch(str(size).strip()):
        count = Fraction(match[1]) * 1024 ** " KMGTP".index((match[2] or " ").upper())
        if count.denominator == 1 and 0 < count <= _MAX_SIZE:
            return int(count)
    raise OSError(errno.EINVAL, f"{size!r} is not a size; write bytes, or such as 512M or 1GiB")
