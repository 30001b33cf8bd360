"""Runs a COMPOUND: its SEQUENCE, then each operation in turn (RFC 8881, section 16.2.3)."""

from functools import partial
from typing import Any

from ....rpc.codec import VERBATIM, WORD, Message, XdrError
from ....rpc.messages import Procedure
from ....rpc.service import Program, Request, do_nothing
from ....rpc.xdr import UNIT
from ...errors import Status, error_for, status_of
from ..wire import compound as wire
from ..wire import operations as ops
from ..wire.sessions import SequenceArguments, SequenceResults
from . import (  # noqa: F401 (they fill HANDLERS)
    data,
    limits,
    listing,
    locks,
    metadata,
    names,
    navigation,
    opens,
    sessions,
    states,
    xattrs,
)
from .clients import Clients
from .compound import HANDLERS, Compound, RefusalError
from .slots import Slot

OK = Status.OK.value
COMPOUND = Procedure(wire.PROGRAM, wire.VERSION, 1, VERBATIM, VERBATIM)
RPC_HEADER_SIZE, SEQUENCE_RESULT_SIZE = 24, 44
ALWAYS_CACHED = 512
"""A reply this short is kept even if the client did not ask."""
_SESSIONLESS = frozenset(
    operation.number
    for operation in (
        ops.EXCHANGE_ID,
        ops.CREATE_SESSION,
        ops.BIND_CONN_TO_SESSION,
        ops.DESTROY_SESSION,
        ops.DESTROY_CLIENTID,
    )
)


class _Run(Compound):
    """A compound, and the reply that it builds."""

    def __init__(self, clients: Clients, request: Request, call: memoryview) -> None:
        (self.tag, minor, self.length), self.at = wire.CALL_HEAD.decode(call)
        super().__init__(clients, request, minor)
        self.call = call
        self.reply = Message()
        wire.REPLY_HEAD.encode(wire.ReplyHead(OK, self.tag, self.length), self.reply)
        self.head_size = len(self.reply)
        self.limit = limits.MAX_RESPONSE
        self.answered = 0

    def fail(self, number: int, status: int, body: Any = 0) -> Message:
        """End the reply with the failure of one more operation."""
        WORD.encode(number, self.reply)
        if number in HANDLERS:
            HANDLERS[number][0].reply.encode((status, body), self.reply)
        else:
            WORD.encode(status, self.reply)
        self.answered += 1
        return self.end(status)

    def end(self, status: int) -> Message:
        head = wire.ReplyHead(status, self.tag, self.answered)
        self.reply[: self.head_size] = wire.REPLY_HEAD.to_bytes(head)
        return self.reply

    def next_number(self) -> int:
        number, self.at = WORD.decode(self.call, self.at)
        is_legal = ops.ACCESS.number <= number <= ops.LAST_OPERATION[self.minor]
        return number if is_legal else wire.ILLEGAL

    async def run(self) -> Message:
        if self.minor not in ops.LAST_OPERATION:
            return self.end(Status.MINOR_VERS_MISMATCH)
        if not self.length:
            return self.reply
        start, number = self.at, self.next_number()
        if number == ops.SEQUENCE.number:
            return await self.run_in_session()
        if number == wire.ILLEGAL:
            return self.fail(number, Status.OP_ILLEGAL)
        if number not in _SESSIONLESS:
            return self.fail(number, Status.OP_NOT_IN_SESSION)
        if self.length > 1:
            return self.fail(number, Status.NOT_ONLY_OP)
        self.at = start
        return await self.run_operations()

    async def run_in_session(self) -> Message:
        call, self.at = ops.SEQUENCE.arguments.decode(self.call, self.at)
        try:
            slot = self.find_slot(call)
            while slot.busy:  # its first copy, from a connection that was lost
                await slot.wait()
                slot = self.find_slot(call)
        except OSError as error:
            return self.fail(ops.SEQUENCE.number, status_of(error))
        shape = self.request.who.uid, self.length
        is_retry = call.sequence == slot.sequence
        if is_retry and slot.shape != shape:
            status = Status.SEQ_FALSE_RETRY if slot.shape else Status.SEQ_MISORDERED
            return self.fail(ops.SEQUENCE.number, status)
        self.enter_session(call)
        if is_retry:
            return slot.reply or self.refuse_retry()
        slot.sequence, slot.shape, slot.busy = call.sequence, shape, True
        kept = None
        try:
            reply, client = await self.run_operations(), self.client
            if client.stake != client.recorded:
                # An open that ends in the compound that made it leaves nothing to reclaim.
                if not client.states:
                    client.stake = client.recorded
                else:
                    await self.clients.record(client)
            is_short = not reply.position and len(reply) <= ALWAYS_CACHED
            if call.cache or is_short or self.length == 1:
                reply.payload = bytes(reply.payload)
                kept = reply
        finally:
            slot.finish(kept)
        return reply

    def find_slot(self, call: SequenceArguments) -> Slot:
        session = self.clients.sessions.get(call.session)
        if session is None:
            raise error_for(Status.BADSESSION)
        self.session, self.client, terms = session, session.client, session.terms
        if self.length > terms.max_operations:
            raise error_for(Status.TOO_MANY_OPS)
        if len(self.request.message) > terms.max_request:
            raise error_for(Status.REQ_TOO_BIG)
        if call.slot >= terms.slots:
            raise error_for(Status.BADSLOT)
        slot = session.slots[call.slot]
        if call.sequence - slot.sequence & 0xFFFFFFFF > 1:
            raise error_for(Status.SEQ_MISORDERED)
        self.limit, self.too_big = terms.max_response, Status.REP_TOO_BIG
        if call.cache and terms.max_cached < self.limit:
            self.limit, self.too_big = terms.max_cached, Status.REP_TOO_BIG_TO_CACHE
        if RPC_HEADER_SIZE + self.head_size + SEQUENCE_RESULT_SIZE > self.limit:
            raise error_for(self.too_big)
        return slot

    def enter_session(self, call: SequenceArguments) -> None:
        session, self.in_session = self.session, True
        if session.latest is not self.visitor:
            session.bind(self.visitor)
        self.clients.renew(self.client)
        highest = session.terms.slots - 1
        results = SequenceResults(call.session, call.sequence, call.slot, highest, highest, 0)
        ops.SEQUENCE.success.encode((ops.SEQUENCE.number, OK, results), self.reply)
        self.answered = 1

    def refuse_retry(self) -> Message:
        """Section 2.10.6.1.3. A lone SEQUENCE is always cached."""
        number = self.next_number()
        is_legal = number != wire.ILLEGAL
        return self.fail(number, Status.RETRY_UNCACHED_REP if is_legal else Status.OP_ILLEGAL)

    async def run_operations(self) -> Message:
        reply, number = self.reply, wire.ILLEGAL
        while self.answered < self.length:
            try:
                number = wire.ILLEGAL
                number = self.next_number()
                if number not in HANDLERS:
                    return self.fail(number, _why_unhandled(number))
                operation, handler = HANDLERS[number]
                arguments, self.at = operation.arguments.decode(self.call, self.at)
            except XdrError:
                return self.fail(number, Status.BADXDR)
            self.is_last = self.answered + 1 == self.length
            self.room = self.limit - RPC_HEADER_SIZE - len(reply) - len(reply.payload) - 2 * UNIT
            try:
                results = await handler(self, arguments)
            except OSError as error:
                return self.fail(number, status_of(error))
            except RefusalError as refusal:
                return self.fail(number, refusal.status, refusal.body)
            before = len(reply)
            operation.success.encode((number, OK, results), reply)
            if RPC_HEADER_SIZE + len(reply) + len(reply.payload) > self.limit:
                reply.cut(before)
                return self.fail(number, self.too_big)
            self.answered += 1
        return reply


def _why_unhandled(number: int) -> int:
    if number == ops.SEQUENCE.number:
        return Status.SEQUENCE_POS
    return Status.OP_ILLEGAL if number == wire.ILLEGAL else Status.NOTSUPP


async def _answer(clients: Clients, request: Request, call: memoryview) -> Message:
    try:
        return await _Run(clients, request, call).run()
    except XdrError:
        return Message(wire.REPLY_HEAD.to_bytes(wire.ReplyHead(Status.BADXDR, b"", 0)))


def _refusal(procedure: Procedure[Any, Any], error: OSError) -> Message:
    return Message(wire.REPLY_HEAD.to_bytes(wire.ReplyHead(status_of(error), b"", 0)))


def program_for(clients: Clients) -> Program:
    return Program({wire.NULL: do_nothing, COMPOUND: partial(_answer, clients)}, _refusal)
