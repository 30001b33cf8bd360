"""A fault as users write it: KIND[:KEY=VALUE,...]."""

import enum
import errno
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

MAX_DELAY = 3600.0

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e-?[0-9]{1,3})?"
_TIME = rf"({_NUMBER}) *(ms|s)"


class Kind(enum.StrEnum):
    DELAY = "delay"
    LOSS = "loss"
    DISCONNECT = "disconnect"
    MEDIUM_ERROR = "medium-error"
    NO_SPACE = "no-space"


class Operation(enum.StrEnum):
    READ = "read"
    WRITE = "write"
    FLUSH = "flush"
    OTHER = "other"


_ON_DATA = (Operation.READ, Operation.WRITE, Operation.FLUSH)
_POSSIBLE = {Kind.MEDIUM_ERROR: _ON_DATA, Kind.NO_SPACE: (Operation.WRITE, Operation.FLUSH)}


class Fault(NamedTuple):
    text: str
    """As written, less case and spaces."""
    kind: Kind
    on: frozenset[Operation]
    rate: float = 1.0
    after: int = 0
    limit: int | None = None
    time: tuple[float, float] = (0.0, 0.0)
    """The shortest and the longest delay, in seconds."""
    seed: int | None = None

    @property
    def is_random(self) -> bool:
        return 0 < self.rate < 1 or self.time[0] != self.time[1]


def parse_faults(texts: str | Iterable[str]) -> list[Fault]:
    return [parse_fault(text) for text in ([texts] if isinstance(texts, str) else texts)]


def parse_fault(text: str) -> Fault:
    if not isinstance(text, str):
        raise TypeError(f"a fault is text, such as 'loss:rate=0.1', not {type(text).__name__}")
    try:
        return _parse(text)
    except ValueError as error:
        raise OSError(errno.EINVAL, f"the fault {text!r} cannot be used: {error}") from None


def _parse(text: str) -> Fault:
    name, _, rest = (part.strip() for part in text.lower().partition(":"))
    if name not in list(Kind):
        raise ValueError(f"write KIND or KIND:KEY=VALUE,... where KIND is {_either(Kind)}")
    kind = Kind(name)
    settings: dict[str, Any] = {}
    for setting in rest.split(",") if rest else ():
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise ValueError(f"{key!r} is not KEY=VALUE; write as in on=read+write,rate=0.5")
        if key not in _KEYS:
            raise ValueError(f"there is no key {key!r}; use {_either(_KEYS)}")
        if key in settings:
            raise ValueError(f"{key} appears twice; keep one")
        try:
            settings[key] = _KEYS[key](value)
        except ValueError as error:
            raise ValueError(f"{key} should be {error}") from None
    if kind is Kind.DELAY and "time" not in settings:
        raise ValueError("a delay needs a time; write delay:time=50ms")
    if kind is not Kind.DELAY and "time" in settings:
        raise ValueError("only a delay has a time; remove it")
    on = settings.setdefault("on", frozenset(_POSSIBLE.get(kind, _ON_DATA)))
    if not on.issubset(possible := _POSSIBLE.get(kind, Operation)):
        raise ValueError(f"{kind} can be only on {_either(possible)}")
    settings["limit"] = settings.pop("count", None)  # A tuple has a `count` of its own.
    return Fault("".join(text.lower().split()).rstrip(":"), kind, **settings)


def _either(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}"


def _operations(text: str) -> frozenset[Operation]:
    try:
        return frozenset(Operation(name.strip()) for name in text.split("+"))
    except ValueError:
        raise ValueError(f"{_either(Operation)}, or several joined by +") from None


def _rate(text: str) -> float:
    match = re.fullmatch(rf"({_NUMBER}) *(%?)", text)
    if not match or (rate := float(match[1]) / (100 if match[2] else 1)) > 1:
        raise ValueError("from 0 to 1, or a percentage such as 10%")
    return rate


def _whole_number(text: str) -> int:
    if not re.fullmatch("[0-9]{1,20}", text):
        raise ValueError("a whole number, of 1 to 20 digits")
    return int(text)


def _time(text: str) -> tuple[float, float]:
    if re.fullmatch(f"{_TIME}(?: *- *{_TIME})?", text):
        times = [float(n) / (1000 if unit == "ms" else 1) for n, unit in re.findall(_TIME, text)]
        if times[0] <= times[-1] <= MAX_DELAY:
            return times[0], times[-1]
    raise ValueError(f"like 50ms, 2s or 10ms-1s, and at most {MAX_DELAY:g}s")


_KEYS: dict[str, Callable[[str], object]] = {
    "on": _operations,
    "rate": _rate,
    "after": _whole_number,
    "count": _whole_number,
    "time": _time,
    "seed": _whole_number,
}
