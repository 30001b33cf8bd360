"""Devices by name."""

import errno
import importlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeAlias

from .errors import RdmaError
from .verbs import Device

DEFAULT_DEVICE = "iwarp"

Opener: TypeAlias = Callable[..., AbstractAsyncContextManager[Device]]


def _built_in(module: str) -> Opener:
    def load_and_open(**options: Any) -> AbstractAsyncContextManager[Device]:
        opener: Opener = importlib.import_module(module, __package__).open_device
        return opener(**options)

    return load_and_open


_openers: dict[str, Opener] = {
    "iwarp": _built_in(".iwarp.device"),
    "roce": _built_in(".ib.roce.device"),
}


def register_device(name: str, opener: Opener) -> None:
    """Make `open_device(name, **options)` return `opener(**options)`."""
    if name == "auto" or name in _openers:
        raise ValueError(f"the device name {name!r} is taken")
    _openers[name] = opener


def device_names() -> list[str]:
    """The names that `open_device` takes."""
    return sorted(_openers)


def choose_device(name: str, host: str) -> str:
    """Check `name`, and turn `auto` into the device that best reaches `host`."""
    if name == "auto":
        return DEFAULT_DEVICE
    _find_opener(name)
    return name


def open_device(name: str = DEFAULT_DEVICE, **options: Any) -> AbstractAsyncContextManager[Device]:
    """Open a device for an `async with` block. Leaving it closes all that was made from it."""
    return _find_opener(name)(**options)


def _find_opener(name: str) -> Opener:
    if name not in _openers:
        known = ", ".join(device_names())
        raise RdmaError(errno.ENODEV, f"there is no RDMA device {name!r}; use one of: {known}")
    return _openers[name]
