"""Operational keys, negotiated by the same rules at both ends (RFC 7143, sections 6.2 and 13)."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..framing import protocol_error
from .text import Pairs, decode_number

LOGIN_SEGMENT = 8192
"""The most data in a PDU until login ends."""
_MAX_LENGTH = (1 << 24) - 1
_NON_ANSWERS = ("Reject", "Irrelevant", "NotUnderstood")


class _Rule(NamedTuple):
    default: str
    settle: Callable[[str, str], str | None]
    """The result of an offer and the answerer's own value, or None if there can be none."""


def _first_in_common(offer: str, own: str) -> str | None:
    return next((choice for choice in offer.split(",") if choice in own.split(",")), None)


def _boolean(default: str, combine: Callable[[Iterable[bool]], bool]) -> _Rule:
    def settle(offer: str, own: str) -> str | None:
        if not {offer, own} <= {"Yes", "No"}:
            return None
        return "Yes" if combine(value == "Yes" for value in (offer, own)) else "No"

    return _Rule(default, settle)


def _number(default: int, low: int, high: int, choose: Callable[[list[int]], int] = min) -> _Rule:
    def settle(offer: str, own: str) -> str | None:
        try:
            values = [decode_number("value", text) for text in (offer, own)]
        except OSError:
            return None
        return str(choose(values)) if all(low <= value <= high for value in values) else None

    return _Rule(str(default), settle)


_RULES = {
    "HeaderDigest": _Rule("None", _first_in_common),
    "DataDigest": _Rule("None", _first_in_common),
    "MaxConnections": _number(1, 1, 65535),
    "InitialR2T": _boolean("Yes", any),
    "ImmediateData": _boolean("Yes", all),
    "MaxBurstLength": _number(262144, 512, _MAX_LENGTH),
    "FirstBurstLength": _number(65536, 512, _MAX_LENGTH),
    "DefaultTime2Wait": _number(2, 0, 3600, max),
    "DefaultTime2Retain": _number(20, 0, 3600),
    "MaxOutstandingR2T": _number(1, 1, 65535),
    "DataPDUInOrder": _boolean("Yes", any),
    "DataSequenceInOrder": _boolean("Yes", any),
    "ErrorRecoveryLevel": _number(0, 0, 2),
    "TaskReporting": _Rule("RFC3720", _first_in_common),
    # Obsolete, but initiators still offer them (section 13.25).
    "IFMarker": _boolean("No", all),
    "OFMarker": _boolean("No", all),
    # RFC 7145, section 6.
    "RDMAExtensions": _boolean("No", all),
    "TargetRecvDataSegmentLength": _number(8192, 512, _MAX_LENGTH),
    "InitiatorRecvDataSegmentLength": _number(8192, 512, _MAX_LENGTH),
}
_SEGMENT = "MaxRecvDataSegmentLength"
_DECLARED = {
    _SEGMENT,
    "InitiatorName",
    "InitiatorAlias",
    "SessionType",
    "TargetName",
    "TargetAlias",
    "TargetAddress",
    "TargetPortalGroupTag",
    "MaxOutstandingUnexpectedPDUs",
    "iSERHelloRequired",
}


@dataclass(frozen=True)
class Parameters:
    header_digest: bool
    data_digest: bool
    initial_r2t: bool
    immediate_data: bool
    max_burst: int
    first_burst: int
    max_outstanding_r2t: int
    rdma_extensions: bool
    send_segment: int
    """The most data that this end may put in a PDU."""
    receive_segment: int


class Negotiation:
    """One end's part. `own` holds its values; for the keys that it omits, the defaults are."""

    def __init__(self, own: Mapping[str, object], *, is_target: bool) -> None:
        self._own = {key: str(value) for key, value in own.items()}
        self._is_target = is_target
        self._proposed: set[str] = set()
        self._unanswered: set[str] = set()
        self._agreed: dict[str, str] = {}
        self.declared: dict[str, str] = {}
        """What the peer has declared."""

    def propose(self, keys: Iterable[str]) -> Pairs:
        """Our values for those of `keys` that neither end has raised yet."""
        fresh = [key for key in keys if key not in self._proposed and key not in self._agreed]
        self._proposed.update(fresh)
        self._unanswered.update(key for key in fresh if key in _RULES)
        return [(key, self._own[key]) for key in fresh]

    def receive(self, pairs: Iterable[tuple[str, str]]) -> Pairs:
        """Take the peer's answers, declarations and offers, and return our answers."""
        answers = []
        for key, value in pairs:
            if key in self._unanswered:
                self._take_answer(key, value)
            elif value in _NON_ANSWERS and key not in ("InitiatorAlias", "TargetAlias"):
                continue
            elif key in _DECLARED:
                if self.declared.setdefault(key, value) != value and key != "TargetAddress":
                    raise protocol_error(f"the peer declared two values for {key}")
            elif key in self._agreed:
                raise protocol_error(f"the peer negotiated {key} twice")
            elif rule := _RULES.get(key):
                result = rule.settle(value, self._own.get(key, rule.default))
                self._agreed[key] = result or rule.default
                answers.append((key, result or "Reject"))
            else:
                answers.append((key, "Reject" if key.endswith("MarkInt") else "NotUnderstood"))
        return answers

    def _take_answer(self, key: str, value: str) -> None:
        self._unanswered.remove(key)
        rule = _RULES[key]
        result = rule.default if value in _NON_ANSWERS else rule.settle(value, self._own[key])
        if result is None:
            raise protocol_error(f"the peer answered {key} with a value that was not on offer")
        self._agreed[key] = result

    def parameters(self) -> Parameters:
        def value(key: str) -> str:
            return self._agreed.get(key, _RULES[key].default)

        rdma_extensions = value("RDMAExtensions") == "Yes"
        if rdma_extensions:
            to_target = int(value("TargetRecvDataSegmentLength"))
            to_initiator = int(value("InitiatorRecvDataSegmentLength"))
            send, receive = (to_initiator, to_target)[:: 1 if self._is_target else -1]
        else:
            send = decode_number(_SEGMENT, self.declared.get(_SEGMENT, str(LOGIN_SEGMENT)))
            receive = int(self._own[_SEGMENT]) if _SEGMENT in self._proposed else LOGIN_SEGMENT
            if not 512 <= send <= _MAX_LENGTH:
                raise protocol_error(f"the peer's {_SEGMENT} is out of range")
        max_burst = int(value("MaxBurstLength"))
        return Parameters(
            header_digest=value("HeaderDigest") == "CRC32C",
            data_digest=value("DataDigest") == "CRC32C",
            initial_r2t=value("InitialR2T") == "Yes",
            immediate_data=value("ImmediateData") == "Yes",
            max_burst=max_burst,
            first_burst=min(int(value("FirstBurstLength")), max_burst),
            max_outstanding_r2t=int(value("MaxOutstandingR2T")),
            rdma_extensions=rdma_extensions,
            send_segment=send,
            receive_segment=receive,
        )
