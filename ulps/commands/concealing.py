"""Keeps the secrets on a command line out of messages that quote it.

A usage error or a mistyped URL is quoted by code that never parsed it, so this goes by looks alone.
"""

import re
from collections.abc import Callable, Iterable

from ..terminal import printable

_MASK = "***"
_SECRET_PARTS = [
    # After USER, up to the last `@`. An NFS URL has no account, and its path may hold anything.
    re.compile(r"(?s)^(?!nfs(?:\+rdma)?://)(?:[^%:/]*:/+|is\w*:)?+[^%:/]*([%:].+@)"),
    re.compile(r"(?s)((?:password|secret)=.+)"),
]


def concealer(arguments: Iterable[str]) -> Callable[[str], str]:
    """Make a function that masks the secrets in `arguments` wherever a text repeats them."""
    spellings: set[str] = set()
    for argument in arguments:
        if spans := [found.span(1) for part in _SECRET_PARTS if (found := part.search(argument))]:
            starts, ends = zip(*spans, strict=True)
            spellings |= _spellings(argument[min(starts) : max(ends)])

    def conceal(text: str) -> str:
        for spelling in sorted(spellings, key=len, reverse=True):
            text = text.replace(spelling, _MASK)
        return text

    return conceal


def _spellings(text: str) -> set[str]:
    # `repr` escapes a single quote only if the whole argument holds a double one too.
    quoted = {text, printable(text), repr(text)[1:-1], repr(text + '"')[1:-2]}
    return quoted | {" ".join(spelling.split()) for spelling in quoted}  # as usage errors have it
