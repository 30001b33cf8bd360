"""Text requests after login, which is to say SendTargets (RFC 7143, appendix C)."""

import logging
from collections.abc import Callable, Iterator

from rdma import Address

from ...framing import protocol_error
from ...terminal import printable
from ..pdus import NO_TAG, TextRequest, TextResponse
from ..portal import Offering
from ..text import decode_text, encode_text
from .datamover import Datamover, log
from .login import MAX_TEXT, PORTAL_GROUP, Visitor


class TextExchange:
    """One exchange at a time: a new request abandons the one under way."""

    def __init__(
        self, mover: Datamover, visitor: Visitor, offering: Callable[[], Offering]
    ) -> None:
        self._mover = mover
        self._visitor = visitor
        self._offering = offering
        self._question = self._answer = b""
        self._transfer_tag = 0
        self._awaited: tuple[int, int] | None = None

    def receive(self, request: TextRequest, data: bytes) -> bool:
        """False if the request continues no exchange of ours."""
        if request.transfer_tag == NO_TAG:
            self._question = self._answer = b""
        elif (request.task_tag, request.transfer_tag) != self._awaited:
            return False
        self._question += data
        if len(self._question) >= MAX_TEXT or (data and self._answer):
            raise protocol_error("its text is too long, or came in the middle of our answer")
        text = b""
        if not request.continues:
            self._answer += encode_text(self._answer_keys())
            size = self._mover.send_segment
            text, self._question, self._answer = self._answer[:size], b"", self._answer[size:]
        final = request.final and not request.continues and not self._answer
        self._transfer_tag = (self._transfer_tag + 1) % NO_TAG
        self._awaited = None if final else (request.task_tag, self._transfer_tag)
        response = TextResponse(
            final=final,
            continues=bool(self._answer),
            task_tag=request.task_tag,
            transfer_tag=NO_TAG if final else self._transfer_tag,
        )
        self._mover.send(response, text)
        return True

    def _answer_keys(self) -> Iterator[tuple[str, str]]:
        for key, value in dict(decode_text(self._question)).items():
            if key != "SendTargets":
                yield key, "NotUnderstood" if key.startswith("X") else "Reject"
            elif value == "All" and self._visitor.target_name is not None:
                yield key, "Reject"
            else:
                offering = self._offering()
                address = f"{self._address(offering)},{PORTAL_GROUP}"
                for name in self._visible(offering, value):
                    yield "TargetName", name
                    yield "TargetAddress", address

    def _visible(self, offering: Offering, wanted: str) -> list[str]:
        visitor = self._visitor
        denials = {
            name: visitor.denial_by(target)
            for name, target in offering.targets.items()
            if wanted == "All" or name == (wanted.lower() or visitor.target_name)
            if visitor.target_name in (None, name)
        }
        visible = [name for name, rule in denials.items() if rule is None]
        level = logging.INFO if visible else logging.WARNING
        for name, rule in denials.items():
            if rule is not None:
                log.log(level, "hid %s in the login of %s: %s", name, visitor, printable(rule))
                level = logging.INFO
        return visible

    def _address(self, offering: Offering) -> Address:
        reached = self._mover.local
        if offering.advertised is None:
            # A zone names an interface of ours, which means nothing to the initiator.
            return Address(reached.host.partition("%")[0], reached.port)
        return Address(offering.advertised.host, offering.advertised.port or reached.port)
