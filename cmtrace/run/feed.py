"""Feeds a view from the kernel or from recordings, until something ends the run."""

import itertools
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import NoReturn

from cmtrace import api
from cmtrace.errors import CmtraceError, naming_descriptor_shortage
from cmtrace.host.output import say
from cmtrace.host.start import starting
from cmtrace.model.batch import View
from cmtrace.model.text import plural
from cmtrace.run import ready
from cmtrace.run.child import OWN_FAILURE, Child
from cmtrace.run.control import Control
from cmtrace.run.relay import Relay
from cmtrace.run.request import Request
from cmtrace.run.signals import stopping_on_signals
from cmtrace.run.status import Progress, Status
from cmtrace.views.several import Several
lazy from cmtrace.recording.replay import Replay
lazy from cmtrace.session.live import Live

#: After a command ends, its last connections may still be closing.
_GRACE_S = 0.2


def run(
    request: Request, make_view: Callable[[Live | Replay], View], status: Callable[[], int] = int
) -> NoReturn:
    """The view is made once the source works, and a failed start leaves no file changed.

    `status` gives the exit status of a run that has no command.
    """
    request = request.for_people()
    if request.read:
        _replay(request, make_view)
        sys.exit(status())
    run_live(request, make_view, status=status)


def run_live(
    request: Request,
    make_view: Callable[[Live], View],
    as_caller: bool = True,
    status: Callable[[], int] = int,
) -> NoReturn:
    if request.ready_file:
        ready.clear(request.ready_file)
    if request.command:
        sys.exit(_trace_command(request, make_view, as_caller))
    run = LiveRun(request, None)
    with stopping_on_signals(run.stop), run.open():
        run.feed(make_view)
    sys.exit(status())


def _trace_command(request: Request, make_view: Callable[[Live], View], as_caller: bool) -> int:
    """It never returns before the command has ended."""
    command = Child(request.command, request.data_on_stdout, as_caller)
    run = LiveRun(request.but(filters=request.filters.but(pid=(command.pid,))), command)
    with ExitStack() as stack:
        try:
            with suppress(BrokenPipeError), naming_descriptor_shortage(), run.open():
                stack.enter_context(closing(Relay(command, run.stop)))
                run.feed(make_view)
        except CmtraceError as error:
            if not command.started:
                command.end()
                raise
            say(str(error))
            if request.duration_ns or request.count:  # the user wants it ended
                command.end()
            elif not command.ended():
                say(f"waiting for the command (pid {command.pid}), which goes on untraced")
                command.wait()
            return OWN_FAILURE
        except BaseException:
            command.end()
            raise
        return command.end()


def _replay(request: Request, make_view: Callable[[Replay], View]) -> None:
    progress, stopped = Progress(), False
    limits = (request.duration_ns, request.count, request.counted_by)
    events = api.open_recordings(
        request.read, request.filters, progress.warn, request.options.private_data, *limits
    )

    def stop() -> None:
        nonlocal stopped
        stopped = True
        events.stop()

    with events, closing(progress), stopping_on_signals(stop):
        request.check_output_is_none_of(events.source.paths)
        batches = events.batches(request.interval_ns)
        with starting(lambda: stopped):
            view = make_view(events.source)
            first = [*itertools.islice(batches, 1)]  # only now can a pipe prove to be no recording
        for batch in itertools.chain(first, batches):
            with progress.step(batch, events.source.progress):
                view.add(batch)
        progress.close()
        view.finish()
    for note in events.notes:
        say(note)
    progress.say_losses()
    say_hidden(events.hidden)


def say_hidden(count: int) -> None:
    if count:
        say(f"not shown: {plural(count, 'harmless failure')}; --harmless shows them")


class LiveRun:
    def __init__(self, request: Request, command: Child | None) -> None:
        self._request, self._command = request, command
        self._stop_at = float("inf")
        self._stop_source: Callable[[], None] = lambda: None
        self._view = Several()

    def open(self) -> api.Events[Live]:
        """Attaches the probes. The caller closes what it gives."""
        request = self._request
        limits = (request.duration_ns, request.count)
        self._events = api.open_trace(request.filters, request.options, *limits, tell=say)
        self._stop_source = self._events.stop
        return self._events

    def stop(self) -> None:
        """Safe in a signal handler or a thread, even before open()."""
        self._stop_at = 0
        self._stop_source()

    def feed(self, make_view: Callable[[Live], View]) -> None:
        request, live = self._request, self._events.source
        with ExitStack() as stack:
            control = None
            if request.control:
                control = stack.enter_context(closing(Control(request.control, live)))
            stack.callback(lambda: self._view.abandon())  # nothing, once it has finished
            with starting(self._is_over):
                self._start(make_view)
            for batch in self._events.batches(request.interval_ns):
                self._view.add(batch)
                if control:
                    control.serve(self._obey)
                if time.monotonic() >= self._stop_at:
                    live.stop()
            self._view.finish()
        say_hidden(self._events.hidden)
        live.session.detach_for_good()

    def _start(self, make_view: Callable[[Live], View]) -> None:
        live = self._events.source
        status = Status(live, bool(self._command), self._request.totals)
        status.say_banner()
        self._view = Several(make_view(live), status)
        if self._request.ready_file:
            ready.announce(self._request.ready_file)
        if command := self._command:

            def on_exit() -> None:
                live.unwatch(command.fd)
                self._stop_at = min(self._stop_at, time.monotonic() + _GRACE_S)

            live.watch(command.fd, on_exit)
            command.start()

    def _is_over(self) -> bool:
        ended = self._command is not None and self._command.ended()
        return ended or time.monotonic() >= self._stop_at or self._events.source.is_over()

    def _obey(self, word: str) -> None:
        live = self._events.source
        if word == "dump":
            live.collect()
        else:
            live.switch(word == "enable")
        for batch in live.pending():
            self._view.add(self._events.wanted_part(batch))
        if word == "dump":
            self._view.dump()
