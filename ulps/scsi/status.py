"""How a command ends: its status (SAM-5, section 5.3) and sense (SPC-4, section 4.5)."""

import enum
import errno
from typing import Annotated, NamedTuple, Self

from construct import BitsInteger, Flag, Int8ub, Int16ub, Int24ub, Int32ub, Padding

from rdma import Buffer
from rdma.layout import Layout


class Status(enum.IntEnum):
    GOOD = 0x00
    CHECK_CONDITION = 0x02
    CONDITION_MET = 0x04
    BUSY = 0x08
    RESERVATION_CONFLICT = 0x18
    TASK_SET_FULL = 0x28
    TASK_ABORTED = 0x40


class SenseKey(enum.IntEnum):
    NO_SENSE = 0x0
    RECOVERED_ERROR = 0x1
    NOT_READY = 0x2
    MEDIUM_ERROR = 0x3
    HARDWARE_ERROR = 0x4
    ILLEGAL_REQUEST = 0x5
    UNIT_ATTENTION = 0x6
    DATA_PROTECT = 0x7
    COPY_ABORTED = 0xA
    ABORTED_COMMAND = 0xB
    MISCOMPARE = 0xE


class Reason(enum.IntEnum):
    """The additional sense code in the high byte, and its qualifier in the low."""

    NONE = 0x0000
    UNREACHABLE_COPY_TARGET = 0x0804
    WRITE_ERROR = 0x0C00
    UNRECOVERED_READ_ERROR = 0x1100
    PARAMETER_LIST_LENGTH_ERROR = 0x1A00
    MISCOMPARE_DURING_VERIFY = 0x1D00
    INVALID_OPERATION_CODE = 0x2000
    BLOCK_ADDRESS_OUT_OF_RANGE = 0x2100
    INVALID_FIELD_IN_CDB = 0x2400
    LOGICAL_UNIT_NOT_SUPPORTED = 0x2500
    INVALID_FIELD_IN_PARAMETER_LIST = 0x2600
    INVALID_RELEASE_OF_RESERVATION = 0x2604
    TOO_MANY_TARGET_DESCRIPTORS = 0x2606
    UNSUPPORTED_TARGET_DESCRIPTOR = 0x2607
    TOO_MANY_SEGMENT_DESCRIPTORS = 0x2608
    UNSUPPORTED_SEGMENT_DESCRIPTOR = 0x2609
    UNEXPECTED_INEXACT_SEGMENT = 0x260A
    INLINE_DATA_LENGTH_EXCEEDED = 0x260B
    WRITE_PROTECTED = 0x2700
    SOFTWARE_WRITE_PROTECTED = 0x2702
    SPACE_ALLOCATION_FAILED = 0x2707
    POWER_ON_OR_RESET = 0x2900
    DEVICE_RESET = 0x2903
    MODE_PARAMETERS_CHANGED = 0x2A01
    RESERVATIONS_PREEMPTED = 0x2A03
    RESERVATIONS_RELEASED = 0x2A04
    REGISTRATIONS_PREEMPTED = 0x2A05
    CAPACITY_CHANGED = 0x2A09
    SAVING_PARAMETERS_NOT_SUPPORTED = 0x3900
    REPORTED_LUNS_CHANGED = 0x3F0E
    INTERNAL_TARGET_FAILURE = 0x4400
    INSUFFICIENT_REGISTRATION_RESOURCES = 0x5504


class FixedSense(NamedTuple):
    has_information: Annotated[bool, Flag]
    response_code: Annotated[int, BitsInteger(7), Padding(12)]
    key: Annotated[int, BitsInteger(4)]
    information: Annotated[int, Int32ub]
    additional_length: Annotated[int, Int8ub, Padding(32)]
    reason: Annotated[int, Int16ub, Padding(8)]
    specific: Annotated[int, Int24ub]


class DescriptorSense(NamedTuple):
    response_code: Annotated[int, Padding(1), BitsInteger(7), Padding(4)]
    key: Annotated[int, BitsInteger(4)]
    reason: Annotated[int, Int16ub, Padding(24)]
    additional_length: Annotated[int, Int8ub]


FIXED_SENSE = Layout(FixedSense)
DESCRIPTOR_SENSE = Layout(DescriptorSense)
CURRENT_FIXED, CURRENT_DESCRIPTOR = 0x70, 0x72


class Sense(NamedTuple):
    key: int
    reason: int
    information: int | None = None
    specific: int = 0

    def encode(self) -> bytes:
        """In the fixed format, which has no room for information of over 32 bits."""
        fits = self.information is not None and self.information < 1 << 32
        information = self.information or 0 if fits else 0
        rest = FIXED_SENSE.size - 8
        return FIXED_SENSE.build(
            FixedSense(fits, CURRENT_FIXED, self.key, information, rest, self.reason, self.specific)
        )

    @classmethod
    def decode(cls, data: Buffer) -> Self:
        """Either format, however short."""
        padded = bytes(data).ljust(FIXED_SENSE.size, b"\0")
        descriptor = DESCRIPTOR_SENSE.parse(padded)
        if descriptor.response_code & ~1 == CURRENT_DESCRIPTOR:
            return cls(descriptor.key, descriptor.reason)
        fixed = FIXED_SENSE.parse(padded)
        information = fixed.information if fixed.has_information else None
        return cls(fixed.key, fixed.reason, information, fixed.specific)

    def __str__(self) -> str:
        numbers = f"sense {self.key:x}/{self.reason >> 8:02x}/{self.reason & 0xFF:02x}"
        words = [_name(SenseKey, self.key), self.reason and _name(Reason, self.reason)]
        return f"{': '.join(word for word in words if word)} ({numbers})".lstrip()


def _name(names: type[enum.IntEnum], value: int) -> str:
    return next((name.name.lower().replace("_", " ") for name in names if name == value), "")


_ERRNO_OF_REASON: dict[int, int] = {
    Reason.INVALID_OPERATION_CODE: errno.EOPNOTSUPP,
    Reason.LOGICAL_UNIT_NOT_SUPPORTED: errno.ENXIO,
    Reason.SPACE_ALLOCATION_FAILED: errno.ENOSPC,
}
_ERRNO_OF_KEY: dict[int, int] = {
    SenseKey.ILLEGAL_REQUEST: errno.EINVAL,
    SenseKey.DATA_PROTECT: errno.EROFS,
    SenseKey.MISCOMPARE: errno.EILSEQ,
}
_ERRNO_OF_STATUS: dict[int, int] = {
    Status.BUSY: errno.EBUSY,
    Status.RESERVATION_CONFLICT: errno.EBUSY,
    Status.TASK_SET_FULL: errno.EBUSY,
}


class ScsiError(OSError):
    """A command ended with a `status` other than GOOD, and for CHECK CONDITION with `sense`."""

    def __init__(self, status: int, sense: Sense | None = None, message: str = "") -> None:
        if sense is None:
            code = _ERRNO_OF_STATUS.get(status, errno.EIO)
            answer = _name(Status, status) or f"status {status:#04x}"
        else:
            code = _ERRNO_OF_REASON.get(sense.reason) or _ERRNO_OF_KEY.get(sense.key, errno.EIO)
            answer = str(sense)
        super().__init__(code, message or f"the disk answered {answer}")
        self.status, self.sense = status, sense

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.status, self.sense, self.strerror)
