"""The choice between the per-packet loops in C and their twins in Python."""

import contextlib
import os
from typing import TypeVar, cast

_Twin = TypeVar("_Twin", bound=type)


def fastest(twin: _Twin) -> _Twin:
    """The C extension's class of the same name, if that was built and is not switched off."""
    if os.environ.get("ULPS_PURE_PYTHON", "0") in ("", "0"):
        with contextlib.suppress(ImportError):
            from .. import _loops

            return cast(_Twin, getattr(_loops, twin.__name__))
    return twin
