"""How a command handler ends with a status other than GOOD."""

from typing import Annotated, NamedTuple

from construct import Int8ub, Int24ub, Int64ub, Padding

from rdma.layout import Layout
from ulps.scsi.status import (
    CURRENT_DESCRIPTOR,
    DESCRIPTOR_SENSE,
    DescriptorSense,
    Reason,
    Sense,
    SenseKey,
)

_POINTS_INTO_CDB = 0xC00000  # SKSV and C/D (SPC-4, section 4.5.2.4.2)


class ReservationConflictError(Exception):
    pass


class CheckConditionError(Exception):
    def __init__(
        self, key: SenseKey, reason: Reason, information: int | None = None, specific: int = 0
    ) -> None:
        self.sense = Sense(key, reason, information, specific)


def illegal(reason: Reason) -> CheckConditionError:
    return CheckConditionError(SenseKey.ILLEGAL_REQUEST, reason)


def invalid_field(byte: int) -> CheckConditionError:
    """Names the byte of the CDB that is wrong."""
    return CheckConditionError(
        SenseKey.ILLEGAL_REQUEST, Reason.INVALID_FIELD_IN_CDB, specific=_POINTS_INTO_CDB | byte
    )


def invalid_parameter() -> CheckConditionError:
    return illegal(Reason.INVALID_FIELD_IN_PARAMETER_LIST)


class _Information(NamedTuple):
    information: Annotated[int, Int64ub]
    """Ends a descriptor that starts with `_INFORMATION_START`."""


class _Specific(NamedTuple):
    kind: Annotated[int, Int8ub]
    length: Annotated[int, Int8ub, Padding(16)]
    specific: Annotated[int, Int24ub, Padding(8)]


_INFORMATION_START = bytes.fromhex("000a8000")  # Type, length and VALID (SPC-4, section 4.5.2.2)
_INFORMATION = Layout(_Information)
_SPECIFIC = Layout(_Specific)


def encode_sense(sense: Sense, *, descriptors: bool) -> bytes:
    if not descriptors:
        return sense.encode()
    rest = b""
    if sense.information is not None:
        rest += _INFORMATION_START + _INFORMATION.build(_Information(sense.information))
    if sense.specific:
        rest += _SPECIFIC.build(_Specific(2, _SPECIFIC.size - 2, sense.specific))
    header = DescriptorSense(CURRENT_DESCRIPTOR, sense.key, sense.reason, len(rest))
    return DESCRIPTOR_SENSE.build(header) + rest
