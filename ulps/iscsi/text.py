"""The key=value text of login and Text PDUs (RFC 7143, section 6.1)."""

import base64
import binascii
import re
from collections.abc import Iterable
from typing import TypeAlias

from rdma import Buffer

from ..framing import protocol_error

Pairs: TypeAlias = list[tuple[str, str]]

_KEY = re.compile(r"[A-Za-z0-9.+@_#-]{1,63}")


def encode_text(pairs: Iterable[tuple[str, str]]) -> bytes:
    return "".join(f"{key}={value}\0" for key, value in pairs).encode(errors="surrogateescape")


def decode_text(data: Buffer) -> Pairs:
    """Errors never quote the text, which may hold a CHAP response."""
    pairs = []
    for item in filter(None, str(data, "utf-8", "surrogateescape").split("\0")):
        key, equals, value = item.partition("=")
        if not (equals and _KEY.fullmatch(key)):
            raise protocol_error("the peer sent text that is not of the form key=value")
        pairs.append((key, value))
    return pairs


def encode_binary(value: bytes) -> str:
    return f"0x{value.hex()}"


def decode_binary(key: str, text: str) -> bytes:
    prefix, digits = text[:2].lower(), text[2:]
    try:
        if prefix == "0x" and digits:
            return binascii.unhexlify(digits.zfill(len(digits) + len(digits) % 2))
        if prefix == "0b" and digits:
            return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        pass
    raise protocol_error(f"the peer's {key} is neither hexadecimal nor base64")


def decode_number(key: str, text: str) -> int:
    if re.fullmatch(r"[0-9]{1,20}", text):
        return int(text)
    if re.fullmatch(r"0[xX][0-9A-Fa-f]{1,16}", text):
        return int(text, 16)
    raise protocol_error(f"the peer's {key} is not a number")
