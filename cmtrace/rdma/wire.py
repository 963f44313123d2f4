"""Follows connections by their messages.

What this host sends is a fact. What it receives, the kernel may ignore: so where an end has an
rdma_cm id, a received message is only evidence, and the event that the id is given decides.
"""

from cmtrace.events import Call, Message
from cmtrace.rdma import causes, consumers
from cmtrace.rdma.decode import HookRecord
from cmtrace.rdma.ends import End, Ends, Stage
from cmtrace.rdma.mad import REQUESTS, Mad
from cmtrace.rdma.outcomes import Emit, Outcomes

#: Two members of enum ib_wc_status. The kernel cancels a message once it has had its answer.
_CANCELLED, _TIMED_OUT = 5, 20
_RESENT = (*REQUESTS, "REP", "DREQ")


class Wire:
    def __init__(self, ends: Ends, outcomes: Outcomes, emit: Emit, sees_ids: bool) -> None:
        self._ends, self._outcomes, self._emit, self.sees_ids = ends, outcomes, emit, sees_ids

    def sent(self, end: End, record: HookRecord, mad: Mad) -> None:
        end.learn_from_message(mad, sent=True)
        if mad.name in _RESENT:
            end.retries = record.retries
        self._message(end, record, mad, "sent", record.retries)
        if mad.name in REQUESTS:
            if end.stage is Stage.NEW:
                end.stage = Stage.CONNECTING
            if end.stage is Stage.CONNECTING and not record.retries:
                end.stopwatch.start("handshake", record.time_ns)
        elif mad.name in ("REJ", "SIDR_REP") and mad.refuses:
            self._sent_refusal(end, record, mad)
        elif mad.name in ("REP", "SIDR_REP"):
            self._outcomes.accept(end, record)
            self._end_lookup(end, record, mad)
        elif mad.name == "RTU":
            self._outcomes.connect(end, record)
        elif mad.name == "DREQ":
            end.closed_by = end.closed_by or "local"
            if end.stage is Stage.NEW:
                end.stage = Stage.OPEN

    def received(self, end: End, record: HookRecord, mad: Mad) -> None:
        end.learn_from_message(mad, sent=False)
        end.repeats = end.repeats + 1 if mad == end.last_received else 0
        end.last_received = mad
        self._message(end, record, mad, "received", end.repeats)
        if mad.name in REQUESTS:
            if end.stage is Stage.NEW:
                end.stage, end.requested_ns = Stage.REQUESTED, record.time_ns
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
        if end.id or mad.name not in _RESENT:
            return
        if record.status == _TIMED_OUT:
            end.retries = record.retries
            self._outcomes.fail(end, record, causes.of_silence(end, mad.name, record.retries, None))
        elif record.status == _CANCELLED and mad.name == "DREQ":
            self._outcomes.close(end, record)

    def callback(self, end: End, record: HookRecord, mad: Mad) -> None:
        fields = {"function": record.site, "status": record.status, "detail": mad.name}
        self._emit(Call, end, record, fields | {"ok": record.status in (0, _CANCELLED)})

    def _sent_refusal(self, end: End, record: HookRecord, mad: Mad) -> None:
        failure = causes.of_refusal(end, mad, sent=True)
        if end.stage is Stage.REQUESTED:
            if end.evidence:
                failure = end.evidence._replace(refusal=mad)
            elif failure.cause == "consumer_reject" and self._never_offered(end):
                failure = causes.of_unoffered_request(end, 0, ())._replace(refusal=mad)
            self._outcomes.reject(end, record, failure)
        elif not end.id:
            self._outcomes.fail(end, record, failure)
        elif end.stage is Stage.CONNECTING:
            end.evidence = failure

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
