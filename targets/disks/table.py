"""How commands are declared, and what their handlers receive."""

import enum
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from rdma import Buffer
from rdma.layout import Header, Layout
from ulps.scsi.commands import Opcode
from ulps.scsi.status import Reason

from .refusals import illegal
from .unit import Access, Link

SERVICE_ACTION = 0x1F
"""Its bits in the second byte of a CDB."""
MAX_CDB = 16


class Request:
    __slots__ = ("borrow", "cdb", "data", "link", "links", "target_name", "unit", "wanted")

    def __init__(
        self,
        target_name: str,
        links: Mapping[int, Link],
        link: Link,
        cdb: bytes,
        data: memoryview,
        borrow: Callable[[int], memoryview],
    ) -> None:
        self.target_name = target_name
        self.links = links
        """To every unit that this initiator reaches, by LUN."""
        self.link = link
        self.unit = link.unit
        self.cdb = cdb
        self.data = data
        self.borrow = borrow
        self.wanted = 0

    def parameters(self, length: int) -> memoryview:
        """The parameter list, all `length` bytes of which must have come."""
        self.wanted = length
        if len(self.data) < length:
            raise illegal(Reason.PARAMETER_LIST_LENGTH_ERROR)
        return self.data[:length]


def parse_parameter(layout: Layout[Header], parameters: Buffer, offset: int = 0) -> Header:
    try:
        return layout.parse(parameters, offset)
    except ValueError:
        raise illegal(Reason.PARAMETER_LIST_LENGTH_ERROR) from None


Handler = Callable[[Request], Awaitable[Buffer | None]]
"""Returns the data-in, if any, or raises one of the `refusals`."""
_Handler = TypeVar("_Handler", bound=Handler)


class Turn(enum.Enum):
    """How a command passes its unit's gate."""

    SHARED = enum.auto()
    ALONE = enum.auto()
    BY_ITSELF = enum.auto()
    """The handler enters the gates that it needs."""


class Command:
    def __init__(
        self,
        usage: bytes,
        action: int | None,
        access: Access,
        turn: Turn,
        needs_thin: bool,
        handler: Handler,
    ) -> None:
        self.opcode, self.action, self.access, self.handler = usage[0], action, access, handler
        self.gated, self.alone = turn is not Turn.BY_ITSELF, turn is Turn.ALONE
        self.needs_thin = needs_thin
        self.usage = usage[:1] + bytes([usage[1] | (action or 0)]) + usage[2:]
        """As REPORT SUPPORTED OPERATION CODES gives it."""
        self.unused_bits = ~int.from_bytes(self.usage.ljust(MAX_CDB, b"\xff"))


class Group(list[Command]):
    """The commands of one subject."""

    def add(
        self,
        opcode: Opcode,
        usage: str,
        access: Access,
        *,
        action: int | None = None,
        turn: Turn = Turn.SHARED,
        needs_thin: bool = False,
    ) -> Callable[[_Handler], _Handler]:
        """Declare a handler.

        `usage` is in hex the bits that may be set in the rest of the CDB, up to the control byte.
        """

        def declare(handler: _Handler) -> _Handler:
            mask = bytes([opcode]) + bytes.fromhex(usage) + b"\0"
            self.append(Command(mask, action, access, turn, needs_thin, handler))
            return handler

        return declare
