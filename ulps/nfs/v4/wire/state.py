"""Arguments and results of the operations on opens and locks (RFC 8881, section 18)."""

import enum
from typing import Annotated, Any, NamedTuple

from ....rpc.xdr import U32, U64, Bool, Enumeration, Maybe, Union, Void
from .basics import Bitmap, ChangeInfo, Owner, Packed, StateId, Text, Verifier

READING, WRITING, BOTH = 1, 2, 3
"""The shares that an open has, or denies to others."""
WANT_MASK, WANT_NO_DELEGATION, WANT_CANCEL = 0xFF00, 0x400, 0x500
WANT_FLAGS = 0x30000
POSIX_LOCKS = 0x4


class CreateHow(enum.IntEnum):
    UNCHECKED = 0
    GUARDED = 1
    EXCLUSIVE = 2
    EXCLUSIVE_4_1 = 3


class Claim(enum.IntEnum):
    NAME = 0
    PREVIOUS = 1
    DELEGATE_CURRENT = 2
    DELEGATE_PREVIOUS = 3
    HANDLE = 4
    DELEGATE_CURRENT_HANDLE = 5
    DELEGATE_PREVIOUS_HANDLE = 6


class Delegation(enum.IntEnum):
    NONE = 0
    NONE_BECAUSE = 3


class NoDelegation(enum.IntEnum):
    NOT_WANTED = 0
    CONTENTION = 1
    RESOURCE = 2
    NOT_FOR_THIS_TYPE = 3
    CANCELLED = 7


class LockType(enum.IntEnum):
    READ = 1
    WRITE = 2
    READ_WAITING = 3
    WRITE_WAITING = 4


class Exclusive(NamedTuple):
    verifier: Verifier
    attributes: Packed


class DelegatedName(NamedTuple):
    delegation: StateId
    name: Text


class OpenArguments(NamedTuple):
    sequence: U32
    """Unused since 4.1, here and below."""
    access: U32
    deny: U32
    owner: Owner
    create: Annotated[
        tuple[int, Any] | None,
        Maybe(
            Union(
                {
                    CreateHow.UNCHECKED: Packed,
                    CreateHow.GUARDED: Packed,
                    CreateHow.EXCLUSIVE: Verifier,
                    CreateHow.EXCLUSIVE_4_1: Exclusive,
                }
            )
        ),
    ]
    claim: Annotated[
        tuple[int, Any],
        Union(
            {
                Claim.NAME: Text,
                Claim.PREVIOUS: U32,
                Claim.DELEGATE_CURRENT: DelegatedName,
                Claim.DELEGATE_PREVIOUS: Text,
                Claim.HANDLE: Void,
                Claim.DELEGATE_CURRENT_HANDLE: StateId,
                Claim.DELEGATE_PREVIOUS_HANDLE: Void,
            }
        ),
    ]


class OpenResults(NamedTuple):
    state: StateId
    directory: ChangeInfo
    flags: U32
    attributes_set: Bitmap
    delegation: Annotated[
        tuple[int, Any],
        Union(
            {
                Delegation.NONE: Void,
                Delegation.NONE_BECAUSE: Union(
                    {NoDelegation.CONTENTION: Bool, NoDelegation.RESOURCE: Bool}, default=Void
                ),
            }
        ),
    ]


class CloseArguments(NamedTuple):
    sequence: U32
    state: StateId


class DowngradeArguments(NamedTuple):
    state: StateId
    sequence: U32
    access: U32
    deny: U32


class NewLocker(NamedTuple):
    open_sequence: U32
    open_state: StateId
    sequence: U32
    owner: Owner


class KnownLocker(NamedTuple):
    state: StateId
    sequence: U32


class LockArguments(NamedTuple):
    type: Annotated[LockType, Enumeration(LockType)]
    reclaim: Bool
    offset: U64
    length: U64
    locker: Annotated[
        tuple[int, NewLocker | KnownLocker], Union({True: NewLocker, False: KnownLocker})
    ]


class LockQuery(NamedTuple):
    type: Annotated[LockType, Enumeration(LockType)]
    offset: U64
    length: U64
    owner: Owner


class UnlockArguments(NamedTuple):
    type: Annotated[LockType, Enumeration(LockType)]
    sequence: U32
    state: StateId
    offset: U64
    length: U64


class Conflict(NamedTuple):
    offset: U64
    length: U64
    type: Annotated[LockType, Enumeration(LockType)]
    owner: Owner
