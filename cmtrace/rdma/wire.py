"""Follows connections by their messages.

What this host sends is a fact. What it receives, the kernel may ignore: so where an end has an
rdma_cm id, a received message is only evidence, and the event that the id is given decides.
"""

from cmtrace.events import Call, Message
from cmtrace.rdma import causes, consumers
from cmtrace.rdma.causes import CANCELLED
from cmtrace.rdma.decode import HookRecord
from cmtrace.rdma.end import End, Stage
from cmtrace.rdma.ends import Ends
from cmtrace.rdma.holders import Holders
from cmtrace.rdma.mad import REQUESTS, Mad
from cmtrace.rdma.outcomes import Emit, Outcomes

_RESENT = (*REQUESTS, "REP", "DREQ")


class Wire:
    def __init__(
        self, ends: Ends, holders: Holders, outcomes: Outcomes, emit: Emit, sees_ids: bool
    ) -> None:
        self._ends, self._holders, self._outcomes, self._emit = ends, holders, outcomes, emit
        self.sees_ids = sees_ids

    def sent(self, end: End, record: HookRecord, mad: Mad) -> None:
        end.learn_from_message(mad, sent=True)
        if mad.name in _RESENT:
            end.retries, end.send_status = record.retries, None
        self._message(end, record, mad, "sent", record.retries)
        if mad.name in REQUESTS:
            if end.stage is Stage.NEW:
                end.stage = Stage.CONNECTING
            if end.stage is Stage.CONNECTING and not record.retries:
                end.stopwatch.start("handshake", record.time_ns)
        elif mad.name in ("REJ", "SIDR_REP") and mad.refuses:
            self._sent_refusal(end, record, mad)
        elif mad.name in ("REP", "SIDR_REP"):
            end.unconfirmed |= mad.name == "REP" and end.stage is Stage.REQUESTED
            self._outcomes.accept(end, record)
            self._end_lookup(end, record, mad)
        elif mad.name == "RTU":
            self._outcomes.connect(end, record)
        elif mad.name == "DREQ":
            end.closed_by = end.closed_by or "local"
            end.closing_ns = end.closing_ns or record.time_ns
            if end.stage is Stage.NEW:
                end.stage = Stage.OPEN

    def received(self, end: End, record: HookRecord, mad: Mad) -> None:
        end.learn_from_message(mad, sent=False)
        end.repeats = end.repeats + 1 if mad == end.last_received else 0
        end.last_received = mad
        end.received_ns = end.received_ns if end.repeats else record.time_ns
        end.acknowledged |= mad.name == "MRA"
        end.unconfirmed &= mad.name != "RTU"
        if mad.name in ("REQ", "REP") and end.stage in (Stage.NEW, Stage.CONNECTING):
            self._ends.await_queue_pair(end)
        self._message(end, record, mad, "received", end.repeats)
        if mad.name in REQUESTS:
            if end.stage is Stage.NEW:
                end.stage, end.requested_ns = Stage.REQUESTED, record.time_ns
                if client := self._ends.client_of(end):
                    end.peer, client.peer = client, end
        elif mad.name in ("REJ", "SIDR_REP") and mad.refuses:
            self._received_refusal(end, record, mad)
        elif mad.name == "DREQ":
            end.closed_by = end.closed_by or "remote"
            if not end.id:
                self._outcomes.close(end, record)
        elif mad.name == "DREP" and end.closed_by and not end.id:
            self._outcomes.close(end, record)
        elif mad.name == "SIDR_REP" and not end.id:
            self._outcomes.connect(end, record)
            self._end_lookup(end, record, mad)

    def send_callback(self, end: End, record: HookRecord, mad: Mad) -> None:
        self.callback(end, record, mad)
        # The cancel of a request may come after the connection has sent something else.
        if mad.name not in _RESENT or (mad.name in REQUESTS and end.stage is Stage.OPEN):
            return
        end.send_status = record.status
        if end.id or not record.status:
            return
        if record.status != CANCELLED:
            end.retries = record.retries
            self._outcomes.fail(end, record, causes.of_failed_send(end, mad.name, None))
        elif mad.name == "DREQ":
            self._outcomes.close(end, record)
        else:
            end.unconfirmed = False

    def callback(self, end: End, record: HookRecord, mad: Mad) -> None:
        fields = {"function": record.site, "status": record.status, "detail": mad.name}
        self._emit(Call, end, record, fields | {"ok": record.status in (0, CANCELLED)})

    def _sent_refusal(self, end: End, record: HookRecord, mad: Mad) -> None:
        failure = causes.of_refusal(end, mad, sent=True)
        if end.stage is Stage.REQUESTED:
            if end.evidence:
                failure = end.evidence._replace(refusal=mad)
            elif failure.cause == "no_listener":
                failure = failure._replace(detail=self._no_listener(end) or failure.detail)
            elif failure.cause == "consumer_reject" and self._never_offered(end):
                failure = causes.of_unoffered_request(end, 0, ())._replace(refusal=mad)
            self._outcomes.reject(end, record, failure)
        elif not end.id:
            self._outcomes.fail(end, record, failure)
        elif end.stage is Stage.CONNECTING:
            end.evidence = failure

    def _no_listener(self, end: End) -> str | None:
        """Only with the ids is it known that no other device has one."""
        sees_all = self.sees_ids and end.lport
        elsewhere = self._holders.open_elsewhere(end)
        return elsewhere or (causes.of_no_listener(end).detail if sees_all else None)

    def _never_offered(self, end: End) -> bool:
        return self.sees_ids and not end.id and bool(end.request and end.request.addresses)

    def _received_refusal(self, end: End, record: HookRecord, mad: Mad) -> None:
        # If the server is on this host, its end may have shown that no application refused.
        shown = end.evidence if end.evidence and end.evidence.refusal == mad else None
        failure = causes.of_refusal(end, mad, sent=False)
        if shown and (shown.cause != failure.cause or not any(mad.private_data)):
            failure = shown
        end.evidence = failure
        if not end.id:
            end.closed_by = end.closed_by or "remote"
            self._outcomes.fail(end, record, failure)

    def _end_lookup(self, end: End, record: HookRecord, mad: Mad) -> None:
        """No message ends the use of a datagram service, so only an id shows its close."""
        if mad.name == "SIDR_REP" and not end.id:
            end.stage = Stage.DONE
            self._ends.linger(end, record.time_ns)

    def _message(
        self, end: End, record: HookRecord, mad: Mad, direction: str, retries: int
    ) -> None:
        parts = [mad.summary]
        if mad.name == "REQ" and consumers.is_nvme(end.port, end.module):
            queue = consumers.nvme_queue(mad.private_data)
            parts.append(queue and f"for NVMe, {queue}")
        fields = {"message": mad.name, "direction": direction, "retries": retries, "mad": mad}
        fields |= {"ok": not mad.refuses, "detail": "; ".join(filter(None, parts)) or None}
        self._emit(Message, end, record, fields)
