"""The rules of persistent reservations (SPC-4, section 5.13), without I/O."""

import enum
from dataclasses import dataclass, field, replace
from typing import Self

from ulps.scsi.device import InitiatorPort
from ulps.scsi.status import Reason

from .refusals import ReservationConflictError, illegal, invalid_field, invalid_parameter

MAX_REGISTRATIONS = 256

Notices = list[tuple[InitiatorPort, Reason]]
"""The unit attentions that a change causes."""


class Kind(enum.IntEnum):
    WRITE_EXCLUSIVE = 1
    EXCLUSIVE_ACCESS = 3
    WRITE_EXCLUSIVE_REGISTRANTS_ONLY = 5
    EXCLUSIVE_ACCESS_REGISTRANTS_ONLY = 6
    WRITE_EXCLUSIVE_ALL_REGISTRANTS = 7
    EXCLUSIVE_ACCESS_ALL_REGISTRANTS = 8

    @property
    def admits_readers(self) -> bool:
        return self.name.startswith("WRITE_EXCLUSIVE")

    @property
    def admits_registrants(self) -> bool:
        return self >= Kind.WRITE_EXCLUSIVE_REGISTRANTS_ONLY

    @property
    def is_held_by_all(self) -> bool:
        return self >= Kind.WRITE_EXCLUSIVE_ALL_REGISTRANTS


@dataclass
class Reservations:
    """Change a `copy`, as a change that is refused may be left half done."""

    keys: dict[InitiatorPort, int] = field(default_factory=dict)
    kind: Kind | None = None
    holder: InitiatorPort | None = None
    """None too when all registrants hold the reservation."""
    persists: bool = False
    generation: int = 0

    def copy(self) -> Self:
        return replace(self, keys=dict(self.keys))

    def is_holder(self, port: InitiatorPort) -> bool:
        if self.kind is not None and self.kind.is_held_by_all:
            return port in self.keys
        return port == self.holder

    def has_full_access(self, port: InitiatorPort) -> bool:
        """By virtue of the present reservation."""
        if self.kind is not None and self.kind.admits_registrants:
            return port in self.keys
        return port == self.holder

    def register(self, port: InitiatorPort, key: int, persists: bool) -> Notices:
        """A key of 0 ends the registration."""
        notices: Notices = []
        if key:
            if port not in self.keys and len(self.keys) >= MAX_REGISTRATIONS:
                raise illegal(Reason.INSUFFICIENT_REGISTRATION_RESOURCES)
            self.keys[port] = key
        elif port in self.keys:
            del self.keys[port]
            if port == self.holder or not self.keys:
                notices = self._end_reservation(port)
        else:
            persists = self.persists
        self.persists = persists
        self._advance()
        return notices

    def reserve(self, port: InitiatorPort, kind: int) -> Notices:
        if self.kind is None:
            self._begin_reservation(port, kind)
        elif not self.is_holder(port) or kind != self.kind:
            raise ReservationConflictError
        return []

    def release(self, port: InitiatorPort, kind: int) -> Notices:
        if not self.is_holder(port):
            return []
        if kind != self.kind:
            raise illegal(Reason.INVALID_RELEASE_OF_RESERVATION)
        return self._end_reservation(port)

    def clear(self, port: InitiatorPort) -> Notices:
        notices = self._tell_others(port, Reason.RESERVATIONS_PREEMPTED)
        self.keys, self.kind, self.holder = {}, None, None
        self._advance()
        return notices

    def preempt(self, port: InitiatorPort, victim_key: int, kind: int) -> Notices:
        """SPC-4, section 5.13.11.4."""
        takes_over = self.kind is not None and victim_key == self.holder_key
        if not victim_key and not takes_over:
            raise invalid_parameter()
        victims = [other for other, key in self.keys.items() if victim_key in (0, key)]
        if not victims:
            raise ReservationConflictError
        for victim in victims:
            if victim != port or not takes_over:
                del self.keys[victim]
        notices = [(other, Reason.REGISTRATIONS_PREEMPTED) for other in victims if other != port]
        if takes_over:
            if kind != self.kind:
                notices += self._tell_others(port, Reason.RESERVATIONS_RELEASED)
            self._begin_reservation(port, kind)
        elif not self.keys:
            self._end_reservation(port)
        self._advance()
        return notices

    @property
    def holder_key(self) -> int:
        return 0 if self.holder is None else self.keys[self.holder]

    def _begin_reservation(self, port: InitiatorPort, kind: int) -> None:
        try:
            self.kind = Kind(kind)
        except ValueError:
            raise invalid_field(2) from None
        self.holder = None if self.kind.is_held_by_all else port

    def _end_reservation(self, port: InitiatorPort) -> Notices:
        was_shared = self.kind is not None and self.kind.admits_registrants
        self.kind = self.holder = None
        return self._tell_others(port, Reason.RESERVATIONS_RELEASED) if was_shared else []

    def _tell_others(self, port: InitiatorPort, reason: Reason) -> Notices:
        return [(other, reason) for other in self.keys if other != port]

    def _advance(self) -> None:
        self.generation = (self.generation + 1) % (1 << 32)
