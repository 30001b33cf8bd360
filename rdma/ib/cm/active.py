"""The connecting end: REQ, then REP and RTU."""

import errno
import secrets
from collections.abc import Callable

from ...errors import RdmaError, rejected_by
from ...verbs import Address, QueuePairState
from ..mad import Patience
from ..queue_pair import ConnectedQueuePair
from ..terms import FOREVER, Terms
from ..wire import MTUS, RC
from . import wire
from .manager import Connection, Manager
from .route import Route


class Attempt(Connection):
    """Asks for a connection by one route. `on_result` is called once it has an outcome."""

    def __init__(
        self,
        manager: Manager,
        route: Route,
        queue_pair: ConnectedQueuePair,
        peer: Address,
        private_data: bytes,
        on_result: Callable[[], object],
    ) -> None:
        super().__init__(manager, route)
        self.reply: wire.Reply | None = None
        self.failure: OSError | None = None
        """An `RdmaError` is the listener's word. Any other says only that none was found."""
        self._candidate, self._peer, self._on_result = queue_pair, peer, on_result
        self._request = wire.request(
            source=route.local_address,
            destination=peer,
            private=private_data,
            local_id=self.local_id,
            guid=manager.guid,
            number=queue_pair.number,
            psn=secrets.randbits(24),
            inbound_reads=queue_pair.read_depth,
            outbound_reads=queue_pair.read_depth,
            buffer_kib=route.buffer_kib,
            transport=wire.RELIABLE if queue_pair.service == RC else wire.UNRELIABLE,
            mtu_code=wire.mtu_code(route.mtu),
            rnr_retries=FOREVER,
        )
        self._ask()

    @property
    def is_pending(self) -> bool:
        return self.reply is None and not self.ended

    def _ask(self) -> None:
        self._number = self.manager.mads.new_transaction_number()
        patience = Patience(first=0.1, longest=1.0, total=self.manager.longest_wait)
        self.await_reply(self._request, self._number, patience, self._time_out)

    def _time_out(self) -> None:
        self.failure = OSError(errno.ETIMEDOUT, "no answer")
        self.withdraw()

    def withdraw(self) -> None:
        if self.is_pending:
            # The peer's ID is unknown, so our GUID tells it whose request this was.
            reason, guid = wire.Reason.TIMEOUT, self.manager.guid.to_bytes(8)
            self.send(
                wire.rejection(self.local_id, 0, wire.ABOUT_OTHER, reason, guid), self._number
            )
            self.end()

    def lose(self, code: int, reason: str) -> None:
        if self.is_pending:
            self.failure = OSError(errno.ECONNREFUSED, "nothing listens")
        super().lose(code, reason)

    def end(self, error: OSError | None = None) -> None:
        was_pending = self.is_pending
        super().end(error)
        if was_pending:
            self._on_result()

    def take(self, message: wire.Message, transaction: int) -> None:
        if not self.is_pending:
            if isinstance(message, wire.Reply) and message == self.reply and self.queue_pair:
                self.send(wire.Ready(self.local_id, self.remote_id), transaction)
            else:
                super().take(message, transaction)
        elif isinstance(message, wire.Reply):
            self._take_acceptance(message, transaction)
        elif isinstance(message, wire.Rejection) and transaction == self._number:
            self._take_rejection(message)

    def _take_acceptance(self, reply: wire.Reply, transaction: int) -> None:
        queue_pair, request = self._candidate, self._request
        if queue_pair.state is not QueuePairState.CONNECTING:
            self.withdraw()
            return
        self.stop_waiting()
        self.reply, self.remote_id, self.peer_number = reply, reply.local_id, reply.number
        mtu = wire.mtu_of(request.mtu_code)
        queue_pair.local_address, queue_pair.peer_address = self.route.local_address, self._peer
        self.adopt(queue_pair)
        self.send(wire.Ready(self.local_id, self.remote_id), transaction)
        queue_pair.establish(
            Terms(
                path=self.route.path,
                peer_number=reply.number,
                mtu=mtu,
                # Each end names the PSN that it expects, not the one that it sends.
                send_psn=reply.psn,
                receive_psn=request.psn,
                outbound_reads=min(request.outbound_reads, reply.inbound_reads),
                window=self.route.window(mtu, reply.buffer_kib),
                rnr_retries=reply.rnr_retries,
            )
        )
        self._on_result()

    def _take_rejection(self, rejection: wire.Rejection) -> None:
        reason, code = rejection.reason, self._request.mtu_code
        if reason == wire.Reason.INVALID_MTU and code > wire.mtu_code(MTUS[0]):
            offered = rejection.information[0] >> 4
            self._request = self._request._replace(
                mtu_code=offered if 0 < offered < code else code - 1
            )
            self._ask()
            return
        if reason == wire.Reason.NO_LISTENER:
            self.failure = OSError(errno.ECONNREFUSED, "nothing listens")
        elif reason == wire.Reason.CONSUMER:
            self.failure = rejected_by(self._peer, rejection.private)
        else:
            name = next(
                (known.name for known in wire.Reason if known == reason), f"reason {reason}"
            )
            words = name.lower().replace("_", " ")
            message = f"{self._peer} refused the RDMA connection ({words}); its log may say why"
            self.failure = RdmaError(errno.ECONNREFUSED, message)
        self.end()
