"""Follows connections by their messages.

What this host sends is a fact. What it receives, the kernel may ignore: so where an end has an
rdma_cm id, a received message is only evidence, and the event that the id is given decides.
"""

from cmtrace.events import Call, Message
from cmtrace.rdma import consumers, verdicts
from cmtrace.rdma.ends import End, Ends, Stage
from cmtrace.rdma.mad import REQUESTS, Mad
from cmtrace.rdma.outcomes import Emit, Outcomes
from cmtrace.rdma.sightings import Sighting

#: Of enum ib_wc_status. A message that has had its answer is cancelled.
_CANCELLED, _TIMED_OUT = 5, 20
_RESENT = (*REQUESTS, "REP", "DREQ")


class Wire:
    def __init__(self, ends: Ends, outcomes: Outcomes, emit: Emit, sees_ids: bool) -> None:
        self._ends, self._outcomes, self._emit, self.sees_ids = ends, outcomes, emit, sees_ids

    def sent(self, end: End, seen: Sighting, mad: Mad) -> None:
        end.learn_from_message(mad, sent=True)
        if mad.name in _RESENT:
            end.retries = seen.retries
        self._message(end, seen, mad, "sent", seen.retries)
        if mad.name in REQUESTS:
            if end.stage is Stage.NEW:
                end.stage = Stage.CONNECTING
            if end.stage is Stage.CONNECTING and not seen.retries:
                end.stopwatch.start("handshake", seen.time_ns)
        elif mad.name in ("REJ", "SIDR_REP") and mad.refuses:
            self._sent_refusal(end, seen, mad)
        elif mad.name in ("REP", "SIDR_REP"):
            self._outcomes.accept(end, seen)
            self._end_lookup(end, seen, mad)
        elif mad.name == "RTU":
            self._outcomes.connect(end, seen)
        elif mad.name == "DREQ":
            end.closed_by = end.closed_by or "local"
            if end.stage is Stage.NEW:
                end.stage = Stage.OPEN

    def received(self, end: End, seen: Sighting, mad: Mad) -> None:
        end.learn_from_message(mad, sent=False)
        end.repeats = end.repeats + 1 if mad == end.last_received else 0
        end.last_received = mad
        self._message(end, seen, mad, "received", end.repeats)
        if mad.name in REQUESTS:
            if end.stage is Stage.NEW:
                end.stage, end.requested_ns = Stage.REQUESTED, seen.time_ns
        elif mad.name in ("REJ", "SIDR_REP") and mad.refuses:
            self._received_refusal(end, seen, mad)
        elif mad.name == "DREQ":
            end.closed_by = end.closed_by or "remote"
            if not end.id:
                self._outcomes.close(end, seen)
        elif mad.name == "DREP" and end.closed_by and not end.id:
            self._outcomes.close(end, seen)
        elif mad.name == "SIDR_REP" and not end.id:
            self._outcomes.connect(end, seen)
            self._end_lookup(end, seen, mad)

    def send_callback(self, end: End, seen: Sighting, mad: Mad) -> None:
        self.callback(end, seen, mad)
        if end.id or mad.name not in _RESENT:
            return
        if seen.status == _TIMED_OUT:
            end.retries = seen.retries
            self._outcomes.fail(end, seen, verdicts.of_silence(end, mad.name, seen.retries, None))
        elif seen.status == _CANCELLED and mad.name == "DREQ":
            self._outcomes.close(end, seen)

    def callback(self, end: End, seen: Sighting, mad: Mad) -> None:
        fields = {"function": seen.site, "status": seen.status, "detail": mad.name}
        self._emit(Call, end, seen, fields | {"ok": seen.status in (0, _CANCELLED)})

    def _sent_refusal(self, end: End, seen: Sighting, mad: Mad) -> None:
        verdict = verdicts.of_refusal(end, mad, sent=True)
        if end.stage is Stage.REQUESTED:
            if end.evidence:
                verdict = end.evidence._replace(refusal=mad)
            elif verdict.cause == "consumer_reject" and self._never_offered(end):
                verdict = verdicts.of_unoffered_request(end, 0, ())._replace(refusal=mad)
            self._outcomes.reject(end, seen, verdict)
        elif not end.id:
            self._outcomes.fail(end, seen, verdict)
        elif end.stage is Stage.CONNECTING:
            end.evidence = verdict

    def _never_offered(self, end: End) -> bool:
        return self.sees_ids and not end.id and bool(end.request and end.request.addresses)

    def _received_refusal(self, end: End, seen: Sighting, mad: Mad) -> None:
        # If the server is on this host, its end may have shown that no application refused.
        shown = end.evidence if end.evidence and end.evidence.refusal == mad else None
        verdict = verdicts.of_refusal(end, mad, sent=False)
        if shown and (shown.cause != verdict.cause or not any(mad.private_data)):
            verdict = shown
        end.evidence = verdict
        if not end.id:
            end.closed_by = end.closed_by or "remote"
            self._outcomes.fail(end, seen, verdict)

    def _end_lookup(self, end: End, seen: Sighting, mad: Mad) -> None:
        """No message ends the use of a datagram service, so only an id shows its close."""
        if mad.name == "SIDR_REP" and not end.id:
            end.stage = Stage.DONE
            self._ends.linger(end, seen.time_ns)

    def _message(self, end: End, seen: Sighting, mad: Mad, direction: str, retries: int) -> None:
        parts = [mad.summary]
        if mad.name == "REQ" and consumers.is_nvme(end.port, end.module):
            queue = consumers.nvme_queue(mad.private_data)
            parts.append(queue and f"for NVMe, {queue}")
        fields = {"message": mad.name, "direction": direction, "retries": retries, "mad": mad}
        fields |= {"ok": not mad.refuses, "detail": "; ".join(filter(None, parts)) or None}
        self._emit(Message, end, seen, fields)
