"""What `why` does, on TCP and RDMA, but it keeps the events too and runs until it is told."""

from concurrent.futures import ThreadPoolExecutor

import cmtrace.api
from cmtrace.diagnosis import sources
from cmtrace.model import keywords
from cmtrace.model.options import Options
from tests.live.world import eventually
from tests.rdma.fabric import SILENT
from tests.rdma.librdmacm import PATIENCE_S


class Why:
    """It is live once it is made, and has its `report` once it is left."""

    def __init__(self, **options):
        self.events, self.report = [], None
        # A request to SILENT is left unanswered for the whole session.
        asked = keywords.filters({"exclude_addr": SILENT}, sources.KINDS)
        # As around a command, which is when `why` asks for the successes too.
        wanted = sources.source_filters(asked, live=True, of_command=True)
        self._trace = cmtrace.api.open_trace(wanted, Options(lists_sockets=True, **options))
        self._diagnosis = sources.diagnosis_of(self._trace.source, True, asked, self._conclude)
        self._reading = ThreadPoolExecutor().submit(self._read)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._trace.stop()
        self._reading.result(PATIENCE_S)

    def matching(self, **fields):
        return [e for e in self.events if all(getattr(e, f) == fields[f] for f in fields)]

    def wait(self, **fields):
        return eventually(lambda: self.matching(**fields), str(fields), PATIENCE_S)

    def _conclude(self, report):
        self.report = report

    def _read(self):
        with self._trace:
            for batch in self._trace.batches():
                self.events += batch.events
                self._diagnosis.add(batch)
            self._diagnosis.finish()
