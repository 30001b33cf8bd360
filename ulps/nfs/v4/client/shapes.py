"""The shapes of our requests, with codecs that are quick when every operation succeeds."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from ....framing import protocol_error
from ....rpc.codec import Codec, XdrError
from ....rpc.messages import Procedure
from ....rpc.xdr import U32, Converted
from ..wire import operations as ops
from ..wire.basics import Text
from ..wire.compound import Operation, Reply, compound_of

Request: TypeAlias = tuple[Any, ...]
"""The tag, the minor version, the number of operations, and then the arguments of each."""
Answer: TypeAlias = list[Any] | Reply
"""The results of each operation, unless one failed."""


class Shape:
    """The operations of a request, less its SEQUENCE.

    A failure in `afterwards` only cuts the results short: the work is done, and must not be
    repeated or denied. `once` has the server keep its reply, in case the request is sent again.
    """

    def __init__(
        self,
        *needed: Operation[Any, Any],
        afterwards: Sequence[Operation[Any, Any]] = (),
        once: bool = False,
    ) -> None:
        self._operations = (ops.SEQUENCE, *needed, *afterwards)
        self.length = len(self._operations)
        self.needed = 1 + len(needed)
        self.once = once
        self.changes = once or ops.WRITE in needed or ops.COPY in needed
        self._shorter: dict[int, Shape] = {}

    def cut_to(self, length: int) -> "Shape":
        if length not in self._shorter:
            needed, rest = self._operations[1 : self.needed], self._operations[self.needed : length]
            self._shorter[length] = Shape(*needed, afterwards=rest, once=self.once)
        return self._shorter[length]

    @functools.cached_property
    def procedure(self) -> Procedure[Request, Answer]:
        general: Procedure[Any, Any] = compound_of(*self._operations)
        arguments: Codec[Any] = Codec(_flat(Text, U32, U32, *map(_numbered, self._operations)))
        results = _AnswerCodec(self._operations, general.results)
        return dataclasses.replace(general, arguments=arguments, results=results)

    def successes(self, reply: Reply) -> list[Any]:
        """Only the last operation may fail, and gives the reply its status (RFC 8881, 16.2.3)."""
        values = []
        for (number, (status, value)), asked in zip(reply.results, self._operations, strict=False):
            if status or number != asked.number:
                break
            values.append(value)
        rest = [status for _, (status, _) in reply.results[len(values) :]]
        if not reply.status or rest not in ([], [reply.status]):
            raise protocol_error("the server's reply does not match the request")
        return values


def _flat(*parts: Any) -> Converted:
    return Converted(*parts, combine=lambda *values: values, split=tuple)


def _numbered(operation: Operation[Any, Any]) -> Converted:
    number, arguments = operation.number, operation.arguments.declaration
    return Converted(U32, arguments, combine=lambda _, it: it, split=lambda it: (number, it))


class _AnswerCodec(Codec[Answer]):
    def __init__(self, operations: Sequence[Operation[Any, Any]], general: Codec[Reply]) -> None:
        parts = [part for each in operations for part in (U32, U32, each.results.declaration)]
        decode_flat = Codec[Any](_flat(U32, Text, U32, *parts)).decode
        length = len(operations)
        numbers, statuses = (0, *(each.number for each in operations)), (0,) * length

        def decode(
            view: memoryview, at: int = 0, placed: memoryview | None = None, /
        ) -> tuple[Answer, int]:
            try:
                flat, end = decode_flat(view, at, placed)
            except XdrError:
                pass
            else:
                # The reply's own status lines up with the numbers of the operations.
                if flat[::3] == numbers and flat[4::3] == statuses and flat[2] == length:
                    return [*flat[5::3]], end
            return general.decode(view, at, placed)

        self.decode = decode
