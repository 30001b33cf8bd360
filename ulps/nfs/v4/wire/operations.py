"""The operations that either of our ends uses, by their names in the specifications."""

from typing import Any

from ....rpc.codec import WORD, Codec
from ....rpc.messages import NOTHING
from ....rpc.xdr import U32, U64, Array, Bool, Payload, declaration_of
from ...errors import Status
from ...model import MAX_XATTR
from . import files, sessions, state
from .basics import MAX_TEXT, Bitmap, ChangeInfo, FileHandle, Packed, StateId, Text, Verifier
from .compound import SMALL_RESULT, Operation

LAST_OPERATION = {1: 58, 2: 75}
"""By minor version. The first is ACCESS."""
MAX_TESTED_STATES = 1024


def _codec(declared: Any) -> Codec[Any]:
    return Codec(declaration_of(declared))


_TEXT: Codec[bytes] = _codec(Text)
_HANDLE: Codec[bytes] = _codec(FileHandle)
_BITMAP: Codec[int] = _codec(Bitmap)
_VERIFIER: Codec[bytes] = _codec(Verifier)
_LINK: Codec[bytes] = Codec(Payload(MAX_TEXT, copied=True))
_FLAVORS: Codec[list[tuple[int, Any]]] = Codec(files.FLAVORS)
_STATES: Codec[list[StateId]] = Codec(Array(StateId, MAX_TESTED_STATES))
_STATUSES: Codec[list[int]] = Codec(Array(U32, MAX_TESTED_STATES))
_SESSION: Codec[bytes] = _codec(sessions.SessionId)
_CLIENT_ID: Codec[int] = _codec(U64)
_FLAG: Codec[bool] = _codec(Bool)
_VALUE: Codec[bytes] = _codec(files.XattrValue)
_STATE, _PACKED, _CHANGE = Codec(StateId), Codec(Packed), Codec(ChangeInfo)
_DENIED: dict[int, Any] = {Status.DENIED: state.Conflict}
_WITH_OWNER = 1024 + SMALL_RESULT
_LISTING = files.MAX_LISTING + SMALL_RESULT

ACCESS = Operation(3, WORD, Codec(files.AccessResults))
CLOSE = Operation(4, Codec(state.CloseArguments), _STATE)
COMMIT = Operation(5, Codec(files.CommitArguments), _VERIFIER)
CREATE = Operation(6, Codec(files.CreateArguments), Codec(files.CreateResults))
GETATTR = Operation(9, _BITMAP, _PACKED, result_size=512)
GETFH = Operation(10, NOTHING, _HANDLE, result_size=140)
LINK = Operation(11, _TEXT, _CHANGE)
LOCK = Operation(12, Codec(state.LockArguments), _STATE, result_size=_WITH_OWNER, failures=_DENIED)
LOCKT = Operation(13, Codec(state.LockQuery), NOTHING, result_size=_WITH_OWNER, failures=_DENIED)
LOCKU = Operation(14, Codec(state.UnlockArguments), _STATE)
LOOKUP = Operation(15, _TEXT, NOTHING, result_size=8)
LOOKUPP = Operation(16, NOTHING, NOTHING, result_size=8)
NVERIFY = Operation(17, _PACKED, NOTHING)
OPEN = Operation(18, Codec(state.OpenArguments), Codec(state.OpenResults))
OPEN_DOWNGRADE = Operation(21, Codec(state.DowngradeArguments), _STATE)
PUTFH = Operation(22, _HANDLE, NOTHING, result_size=8)
PUTPUBFH = Operation(23, NOTHING, NOTHING, result_size=8)
PUTROOTFH = Operation(24, NOTHING, NOTHING, result_size=8)
READ = Operation(25, Codec(files.ReadArguments), Codec(files.ReadResults))
READDIR = Operation(26, Codec(files.ReaddirArguments), Codec(files.Listing), result_size=_LISTING)
READLINK = Operation(27, NOTHING, _LINK, result_size=MAX_TEXT + SMALL_RESULT)
REMOVE = Operation(28, _TEXT, _CHANGE)
RENAME = Operation(29, Codec(files.RenameArguments), Codec(files.RenameResults))
RESTOREFH = Operation(31, NOTHING, NOTHING, result_size=8)
SAVEFH = Operation(32, NOTHING, NOTHING, result_size=8)
SECINFO = Operation(33, _TEXT, _FLAVORS, result_size=512)
SETATTR = Operation(34, Codec(files.SetattrArguments), _BITMAP, any_failure=Bitmap)
VERIFY = Operation(37, _PACKED, NOTHING)
WRITE = Operation(38, Codec(files.WriteArguments), Codec(files.WriteResults))

BACKCHANNEL_CTL = Operation(40, Codec(sessions.BackchannelArguments), NOTHING)
BIND_CONN_TO_SESSION = Operation(41, Codec(sessions.Binding), Codec(sessions.Binding))
EXCHANGE_ID = Operation(
    42, Codec(sessions.ExchangeArguments), Codec(sessions.ExchangeResults), result_size=4096
)
CREATE_SESSION = Operation(
    43,
    Codec(sessions.CreateSessionArguments),
    Codec(sessions.CreateSessionResults),
    result_size=128,
)
DESTROY_SESSION = Operation(44, _SESSION, NOTHING)
FREE_STATEID = Operation(45, _STATE, NOTHING)
SECINFO_NO_NAME = Operation(52, WORD, _FLAVORS, result_size=512)
SEQUENCE = Operation(53, Codec(sessions.SequenceArguments), Codec(sessions.SequenceResults))
TEST_STATEID = Operation(55, _STATES, _STATUSES)
DESTROY_CLIENTID = Operation(57, _CLIENT_ID, NOTHING)
RECLAIM_COMPLETE = Operation(58, _FLAG, NOTHING)

ALLOCATE = Operation(59, Codec(files.Extent), NOTHING)
COPY = Operation(
    60,
    Codec(files.CopyArguments),
    Codec(files.CopyResults),
    failures={Status.OFFLOAD_NO_REQS: files.CopyTerms},
)
DEALLOCATE = Operation(62, Codec(files.Extent), NOTHING)
SEEK = Operation(69, Codec(files.SeekArguments), Codec(files.SeekResults))
GETXATTR = Operation(72, _TEXT, _VALUE, result_size=MAX_XATTR + SMALL_RESULT)
SETXATTR = Operation(73, Codec(files.SetXattrArguments), _CHANGE)
LISTXATTRS = Operation(
    74, Codec(files.ListXattrsArguments), Codec(files.XattrNames), result_size=_LISTING
)
REMOVEXATTR = Operation(75, _TEXT, _CHANGE)
