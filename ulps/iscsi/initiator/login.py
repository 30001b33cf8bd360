"""The initiator's side of login (RFC 7143, sections 6.3 and 12.1.3). It does no I/O."""

import errno
from collections.abc import Generator, Mapping
from typing import TypeAlias, TypeVar

from ...framing import protocol_error
from ...terminal import printable
from ...urls import UrlError, parse_address
from ..chap import ALGORITHMS, Account, Challenge
from ..negotiation import LOGIN_SEGMENT, Negotiation, Parameters
from ..pdus import LoginRequest, LoginResponse, LoginStatus, Stage
from ..text import Pairs, decode_text, encode_text
from ..url import DEFAULT_PORT, Source
from .datamover import MAX_BURST

MAX_ROUNDS = 64
"""Responses in one login, which also bounds their text."""

T = TypeVar("T")
Dialogue: TypeAlias = Generator[tuple[LoginRequest, bytes], tuple[LoginResponse, bytes], T]
"""Yields each request with its data, and is sent the response."""

_SHA256 = "7"
_SESSION_KEYS = {
    "ImmediateData": "Yes",
    "MaxBurstLength": MAX_BURST,
    "MaxConnections": 1,
    "DataPDUInOrder": "Yes",
    "DataSequenceInOrder": "Yes",
    "DefaultTime2Wait": 0,
    "DefaultTime2Retain": 0,
    "ErrorRecoveryLevel": 0,
}
# RFC 7143, section 13: "Irrelevant when: SessionType=Discovery".
_NOT_FOR_DISCOVERY = {
    "DataPDUInOrder",
    "DataSequenceInOrder",
    "FirstBurstLength",
    "ImmediateData",
    "InitialR2T",
    "MaxBurstLength",
    "MaxConnections",
    "MaxOutstandingR2T",
}


class RedirectError(OSError):
    def __init__(self, host: str, port: int, permanent: bool) -> None:
        super().__init__(errno.ELOOP, "the target redirects without end; check its portals")
        self.portal, self.permanent = (host, port), permanent


class MistakenAlgorithmError(OSError):
    """tgt agrees to the number of SHA-256, means SHA-1 by it, and finds our response malformed."""


class Login:
    """A `source` without a target opens a discovery session."""

    def __init__(
        self, source: Source, keys: Mapping[str, object], portal: str, *, offer_sha256: bool
    ) -> None:
        self._algorithms = [number for number in ALGORITHMS if offer_sha256 or number != _SHA256]
        self._algorithm = ""
        self._source = source
        self._portal = portal
        self._keys = {**_SESSION_KEYS, **keys}
        self._negotiation = Negotiation(self._keys, is_target=False)
        self._stage: int = Stage.SECURITY
        self._rounds = 0
        self._security: dict[str, str] = {}
        self._answers: Pairs = []

    def run(self) -> Dialogue[Parameters]:
        source = self._source
        pairs = [("InitiatorName", source.initiator_name)]
        if source.target is None:
            pairs += [("SessionType", "Discovery")]
        else:
            pairs += [("SessionType", "Normal"), ("TargetName", source.target)]
        methods = "CHAP" if source.target_account else "CHAP,None" if source.account else "None"
        yield from self._exchange([*pairs, ("AuthMethod", methods)])
        method = self._security.get("AuthMethod", "None")
        if source.account and method == "CHAP" and self._stage == Stage.SECURITY:
            yield from self._authenticate(source.account)
        elif source.target_account:
            raise _unproven(f"{self._portal} skipped authentication")
        elif method != "None":
            raise self._refusal(LoginStatus.AUTHENTICATION_FAILED)
        while self._stage == Stage.SECURITY:
            yield from self._exchange([])
        irrelevant = _NOT_FOR_DISCOVERY if source.target is None else ()
        while self._stage != Stage.FULL_FEATURE:
            wanted = (key for key in self._keys if key not in irrelevant)
            yield from self._exchange(self._negotiation.propose(wanted))
        return self._negotiation.parameters()

    def _authenticate(self, account: Account) -> Dialogue[None]:
        yield from self._exchange([("CHAP_A", ",".join(self._algorithms))], transit=False)
        algorithm = self._algorithm = self._security.get("CHAP_A", "")
        if algorithm not in self._algorithms:
            raise protocol_error("the target has no CHAP algorithm of ours; enable SHA-256 or MD5")
        answer = Challenge.from_keys(algorithm, self._security).answer(account)
        expected = self._source.target_account
        if expected is None:
            yield from self._exchange(answer)
            return
        challenge = Challenge.new(algorithm)
        self._security.clear()
        yield from self._exchange(answer + challenge.to_keys())
        if "CHAP_R" not in self._security:
            raise _unproven(f"{self._portal} ignored our challenge")
        if not challenge.is_met(self._security, expected):
            raise _unproven(f"{self._portal} answered our challenge wrongly")

    def _exchange(self, pairs: Pairs, *, transit: bool = True) -> Dialogue[None]:
        """Send `pairs` and the answers that we owe, and take in the whole of the reply."""
        following = Stage.OPERATIONAL if self._stage == Stage.SECURITY else Stage.FULL_FEATURE
        plain = LoginRequest(stage=self._stage, isid=self._source.isid)
        text = encode_text(self._answers + pairs)
        while len(text) > LOGIN_SEGMENT:
            yield from self._round(plain._replace(continues=True), text[:LOGIN_SEGMENT])
            text = text[LOGIN_SEGMENT:]
        request = plain._replace(transit=True, next_stage=following) if transit else plain
        response, text = yield from self._round(request, text)
        while response.continues:
            response, more = yield from self._round(request, b"")
            text += more
        operational = []
        for key, value in decode_text(text):
            if key == "AuthMethod" or key.startswith("CHAP_"):
                self._security[key] = value
            else:
                operational.append((key, value))
        self._answers = self._negotiation.receive(operational)
        if response.transit:
            if not transit or response.next_stage != following:
                raise protocol_error("the target moved to a stage of login that we did not ask for")
            self._stage = following

    def _round(self, request: LoginRequest, text: bytes) -> Dialogue[tuple[LoginResponse, bytes]]:
        self._rounds += 1
        if self._rounds > MAX_ROUNDS:
            raise protocol_error(f"the target did not finish login in {MAX_ROUNDS} responses")
        response, reply = yield request, text
        if response.status in (LoginStatus.MOVED_TEMPORARILY, LoginStatus.MOVED_PERMANENTLY):
            raise _redirection(reply, response.status == LoginStatus.MOVED_PERMANENTLY)
        if response.status == LoginStatus.INITIATOR_ERROR and self._algorithm == _SHA256:
            raise MistakenAlgorithmError
        if response.status:
            raise self._refusal(response.status)
        return response, reply

    def _refusal(self, status: int) -> OSError:
        source = self._source
        target = printable(source.target or "discovery")
        code, why = errno.EPROTO, f"status {status:#06x}; see the target's log"
        if status == LoginStatus.AUTHENTICATION_FAILED and source.account is None:
            code, why = errno.EACCES, "authentication is required; give a CHAP user and secret"
        elif status == LoginStatus.AUTHENTICATION_FAILED:
            code, why = errno.EACCES, "authentication failed; check the CHAP user and secret"
            if source.target_account:
                why += ", and that the target is set up for mutual CHAP"
        elif status == LoginStatus.NOT_AUTHORIZED:
            name = printable(source.initiator_name)
            code, why = errno.EACCES, f"access is denied; allow this address and {name} there"
        elif status in (LoginStatus.NOT_FOUND, LoginStatus.TARGET_REMOVED):
            code, why = errno.ENOENT, "target not found; `ulps discover` lists those open to you"
        elif status in (LoginStatus.SERVICE_UNAVAILABLE, LoginStatus.OUT_OF_RESOURCES):
            # Linux also says so of a target that it does not have.
            code, why = errno.EBUSY, "it is unavailable; check the name, or try again later"
        return OSError(code, f"{self._portal} refused the login to {target}: {why}")


def _unproven(cause: str) -> OSError:
    remedy = "check target_user and target_secret, and the target's mutual CHAP settings"
    return OSError(errno.EACCES, f"mutual authentication failed: {cause}; {remedy}")


def _redirection(text: bytes, permanent: bool) -> OSError:
    address, _, _ = dict(decode_text(text)).get("TargetAddress", "").partition(",")
    try:
        return RedirectError(*parse_address(address, DEFAULT_PORT), permanent)
    except UrlError:
        return protocol_error("the target redirected us to a malformed address; check its portals")
