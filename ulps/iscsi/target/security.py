"""The security stage of a login (RFC 7143, sections 9.2.1 and 12.1)."""

import enum
from collections.abc import Mapping

from ...terminal import printable
from ..chap import ALGORITHMS, Account, Challenge
from ..pdus import LoginStatus
from ..portal import Authentication
from ..text import Pairs


class LoginError(Exception):
    def __init__(self, status: LoginStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def is_security_key(key: str) -> bool:
    return key == "AuthMethod" or key.startswith("CHAP_")


def _failure(reason: str) -> LoginError:
    return LoginError(LoginStatus.AUTHENTICATION_FAILED, reason)


class _Due(enum.Enum):
    METHOD = "AuthMethod"
    ALGORITHM = "CHAP_A"
    RESPONSE = "CHAP_R"
    NOTHING = ""


class Security:
    def __init__(self, authentication: Authentication) -> None:
        self._authentication = authentication
        self._due = _Due.METHOD
        self._challenge: Challenge
        self.account: Account | None = None
        """The one that the initiator has proved."""

    @property
    def is_satisfied(self) -> bool:
        return self.account is not None or not self._authentication.initiators

    def insist(self) -> None:
        if not self.is_satisfied:
            raise _failure("it did not authenticate, and CHAP is required")

    def receive(self, keys: Mapping[str, str]) -> Pairs:
        if self._due.value not in keys:
            raise _failure("it sent the keys of its authentication out of order")
        if self._due is _Due.METHOD:
            return self._choose_method(keys["AuthMethod"].split(","))
        if self._due is _Due.ALGORITHM:
            return self._pose_challenge(keys["CHAP_A"].split(","))
        return self._verify(keys)

    def _choose_method(self, offered: list[str]) -> Pairs:
        if self._authentication.initiators:
            if "CHAP" not in offered:
                raise _failure("it did not offer CHAP, which is required")
            self._due = _Due.ALGORITHM
            return [("AuthMethod", "CHAP")]
        if "None" not in offered:
            raise _failure("it insists on authentication, and no CHAP account is configured")
        self._due = _Due.NOTHING
        return [("AuthMethod", "None")]

    def _pose_challenge(self, offered: list[str]) -> Pairs:
        algorithm = next((choice for choice in offered if choice in ALGORITHMS), None)
        if algorithm is None:
            raise _failure("it offered none of MD5, SHA-1 and SHA-256 for CHAP")
        self._challenge, self._due = Challenge.new(algorithm), _Due.RESPONSE
        return [("CHAP_A", algorithm), *self._challenge.to_keys()]

    def _verify(self, keys: Mapping[str, str]) -> Pairs:
        self._due = _Due.NOTHING
        accounts = self._authentication.initiators
        proved = [account for account in accounts if self._challenge.is_met(keys, account)]
        if not proved:
            # An unknown name stays out of the log: it may be a secret in the wrong field.
            user = keys.get("CHAP_N", "")
            if any(account.user == user for account in accounts):
                raise _failure(f"its CHAP secret for the user {printable(user)} is wrong")
            raise _failure("its CHAP user is unknown")
        answer = self._prove_ourselves(keys, proved[0]) if {"CHAP_I", "CHAP_C"} & {*keys} else []
        self.account = proved[0]
        return answer

    def _prove_ourselves(self, keys: Mapping[str, str], theirs: Account) -> Pairs:
        ours = self._authentication.target
        challenge = Challenge.from_keys(self._challenge.algorithm, keys)
        if ours is None:
            raise _failure("it asked for mutual CHAP, and the target has no account of its own")
        if challenge.value == self._challenge.value:
            raise _failure("it reflected our CHAP challenge")
        if ours.secret == theirs.secret:
            raise _failure("mutual CHAP needs a different secret in each direction")
        return challenge.answer(ours)
