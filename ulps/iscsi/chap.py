"""CHAP (RFC 1994, as RFC 7143 uses it in sections 9.2.1 and 12.1.3)."""

import hashlib
import hmac
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from ..framing import protocol_error
from .text import Pairs, decode_binary, decode_number, encode_binary

ALGORITHMS = {"7": "sha256", "6": "sha1", "5": "md5"}
"""By their value of CHAP_A, strongest first."""
MAX_CHALLENGE = 1024


@dataclass(frozen=True)
class Account:
    user: str
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class Challenge:
    algorithm: str
    identifier: int
    value: bytes

    @classmethod
    def new(cls, algorithm: str) -> Self:
        size = hashlib.new(ALGORITHMS[algorithm]).digest_size
        return cls(algorithm, secrets.randbelow(256), secrets.token_bytes(size))

    @classmethod
    def from_keys(cls, algorithm: str, keys: Mapping[str, str]) -> Self:
        identifier = decode_number("CHAP_I", keys.get("CHAP_I", ""))
        value = decode_binary("CHAP_C", keys.get("CHAP_C", ""))
        if identifier > 255 or not 0 < len(value) <= MAX_CHALLENGE:
            raise protocol_error("the peer's CHAP challenge is out of range")
        return cls(algorithm, identifier, value)

    def to_keys(self) -> Pairs:
        return [("CHAP_I", str(self.identifier)), ("CHAP_C", encode_binary(self.value))]

    def answer(self, account: Account) -> Pairs:
        return [("CHAP_N", account.user), ("CHAP_R", encode_binary(self._response(account)))]

    def is_met(self, keys: Mapping[str, str], account: Account) -> bool:
        response = decode_binary("CHAP_R", keys.get("CHAP_R", ""))
        # The name is text, even if it looks like a number.
        matches = hmac.compare_digest(response, self._response(account))
        return matches and keys.get("CHAP_N") == account.user

    def _response(self, account: Account) -> bytes:
        material = bytes([self.identifier]) + account.secret + self.value
        return hashlib.new(ALGORITHMS[self.algorithm], material).digest()
