"""Runs a tracer in a thread, and lets a test wait for its events."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec

import cmtrace
from tests.conftest import CONFIRMED_CAUSES
from tests.features import kernel_has
from tests.rdma.fabric import HERE
from tests.rdma.librdmacm import PATIENCE_S, Id

#: Only BCC can trace modules that have no BTF.
ENGINE = "auto" if kernel_has("module_btf") else "bcc"
COMMAND = [sys.executable, "-m", "cmtrace"]
OUTCOMES = ("listen", "connect", "accept", "reject", "close")

ports = itertools.count(8000)


def owner(pid):
    """The `pid` of the CM's events. BCC cannot read whose an id is."""
    return None if ENGINE == "bcc" else pid


def pick(event, *names):
    return tuple(event.get(name) for name in names)


class Trace:
    """Of RDMA, with each event as its JSON would be. It is live once it is made."""

    def __init__(self, **options):
        self.events = []
        self._changed = threading.Condition()
        self._source = cmtrace.trace(proto="rdma", **{"engine": ENGINE} | options)
        self.notes = self._source.source.notes
        self._reading = ThreadPoolExecutor().submit(self._read)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._source.stop()
        self._reading.result(PATIENCE_S)

    def matching(self, **fields):
        return [e for e in self.events if pick(e, *fields) == tuple(fields.values())]

    def wait(self, count=1, **fields):
        with self._changed:
            came = self._changed.wait_for(lambda: len(self.matching(**fields)) >= count, PATIENCE_S)
        assert not self._reading.done(), self._reading.exception()
        assert came, f"no {count} of {fields}; the last were {self.events[-6:]}"
        CONFIRMED_CAUSES.update(pick(e, "proto", "cause") for e in self.matching(**fields))
        return self.matching(**fields)

    def wait_until(self, test):
        """The first event that passes."""
        with self._changed:
            self._changed.wait_for(lambda: any(map(test, self.events)), PATIENCE_S)
        assert any(map(test, self.events)), f"the last were {self.events[-6:]}"
        return next(filter(test, self.events))

    def catch_up(self):
        """Waits for all that has happened so far, by making an event that comes after it."""
        port = next(ports)
        with Id() as marker:
            marker.connect(HERE, port).told()
        self.wait(event="connect", port=port)

    def only(self, **fields):
        """The one event with these fields."""
        self.wait(**fields)
        self.catch_up()
        [event] = self.matching(**fields)
        return event

    def runs(self):
        """Of all its programs, while the kernel's statistics are on."""
        return sum(each.runs for each in self._source.source.probing["rdma"].probes.runs().values())

    def skipped(self):
        return self._source.source.session.state.gaps

    def story(self, **fields):
        """The kinds of the default events, in order."""
        return [e["event"] for e in self.matching(**fields) if e["event"] in OUTCOMES]

    def _read(self):
        for event in self._source:
            with self._changed:
                self.events.append(msgspec.to_builtins(event))
                self._changed.notify_all()
