"""The connecting end: REQ, then REP and RTU."""

import errno
import secrets

from ...errors import RdmaError, rejected_by
from ...verbs import QueuePairState
from ..queue_pair import ConnectedQueuePair
from ..terms import FOREVER, Terms
from ..wire import MTUS, RC
from . import wire
from .manager import Manager
from .route import Route
from .search import Inquiry, Search


class Attempt(Inquiry):
    """Asks for a connection by one route."""

    receipt_subject = wire.ABOUT_REQUEST

    def __init__(
        self,
        manager: Manager,
        queue_pair: ConnectedQueuePair,
        private_data: bytes,
        search: Search,
        route: Route,
    ) -> None:
        super().__init__(manager, search, route)
        self._reply: wire.Reply | None = None
        self._candidate, self._peer = queue_pair, search.peer
        self._request = wire.request(
            source=route.local_address,
            destination=search.peer,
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
        self.ask(self._request)

    def withdraw(self) -> None:
        if self.is_pending:
            # The peer's ID is unknown, so our GUID tells it whose request this was.
            reason, guid = wire.Reason.TIMEOUT, self.manager.guid.to_bytes(8)
            self.send(wire.rejection(self.local_id, 0, wire.ABOUT_OTHER, reason, guid), self.number)
            self.end()

    def take(self, message: wire.Message, transaction: int) -> None:
        if not self.is_pending:
            if isinstance(message, wire.Reply) and message == self._reply and self.queue_pair:
                self.send(wire.Ready(self.local_id, self.remote_id), transaction)
            else:
                super().take(message, transaction)
        elif isinstance(message, wire.Reply):
            self._take_acceptance(message, transaction)
        elif isinstance(message, wire.Rejection) and transaction == self.number:
            self._take_rejection(message)
        else:
            self.manager.count_stale()

    def _take_acceptance(self, reply: wire.Reply, transaction: int) -> None:
        queue_pair, request = self._candidate, self._request
        if queue_pair.state is not QueuePairState.CONNECTING or self.search.is_settled:
            self.withdraw()
            return
        self.succeed(reply)
        self._reply, self.remote_id, self.peer_number = reply, reply.local_id, reply.number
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

    def _take_rejection(self, rejection: wire.Rejection) -> None:
        reason, code = rejection.reason, self._request.mtu_code
        if reason == wire.Reason.INVALID_MTU and code > wire.mtu_code(MTUS[0]):
            offered = rejection.information[0] >> 4
            self._request = self._request._replace(
                mtu_code=offered if 0 < offered < code else code - 1
            )
            self.ask(self._request)
            return
        if reason == wire.Reason.CONSUMER:
            self.search.refusal = rejected_by(self._peer, rejection.private)
        elif reason != wire.Reason.NO_LISTENER:
            name = next(
                (known.name for known in wire.Reason if known == reason), f"reason {reason}"
            )
            words = name.lower().replace("_", " ")
            message = f"{self._peer} refused the RDMA connection ({words}); its log may say why"
            self.search.refusal = RdmaError(errno.ECONNREFUSED, message)
        self.end()
