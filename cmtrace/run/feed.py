"""Feeds a view from the kernel or from recordings, until something ends the run."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from cmtrace import api
from cmtrace.errors import BadValue
from cmtrace.host.output import say, unwritable
from cmtrace.model.batch import View
from cmtrace.run.child import Child
from cmtrace.run.control import Control
from cmtrace.run.request import Request
from cmtrace.run.signals import children_got_it_too, stopping_on_signals
from cmtrace.run.status import Progress, Status
from cmtrace.views.several import Several

if TYPE_CHECKING:
    from cmtrace.recording.replay import Replay
    from cmtrace.session.live import Live

#: After a command ends, its last connections may still be closing.
_GRACE_S = 0.2


def run(request: Request, make_view: Callable[["Live | Replay"], View]) -> NoReturn:
    """The view is made once the source works, so that a failed start overwrites nothing."""
    if request.read:
        sys.exit(_replay(request, make_view))
    run_live(request, make_view)


def run_live(
    request: Request, make_view: Callable[["Live"], View], as_caller: bool = True
) -> NoReturn:
    _clear_ready_file(request.ready_file)
    command = None
    if request.command:
        command = Child(request.command, request.data_on_stdout, as_caller)
        request = request.but(filters=request.filters.but(pid=(command.pid,)))
    try:
        LiveRun(request, command).feed(make_view)
    except BrokenPipeError:
        if not command:
            raise
    finally:
        status = command.finish() if command else 0
    sys.exit(status)


def _clear_ready_file(path: Path | None) -> None:
    if not path or not os.path.lexists(path):
        return
    if not path.is_file() or path.stat().st_size:
        raise BadValue(f"{str(path)!r} exists and is not empty: give another path", "ready_file")
    try:
        path.unlink()
    except OSError as error:
        raise unwritable(path, error, "ready_file") from None


def _replay(request: Request, make_view: Callable[["Replay"], View]) -> int:
    progress = Progress()
    limits = (request.duration_ns, request.count)
    events = api.open_recordings(
        request.read, request.filters, progress.warn, request.options.private_data, *limits
    )
    with events, closing(progress), stopping_on_signals(lambda _: events.stop()):
        view = make_view(events.source)
        for batch in events.batches(request.interval_ns):
            with progress.step(batch, events.source.progress):
                view.add(batch)
        progress.close()
        view.finish()
    progress.say_losses()
    return 0


class LiveRun:
    def __init__(self, request: Request, command: Child | None) -> None:
        self._request, self._command = request, command
        self._stop_at = float("inf")
        self._stop_source: Callable[[], None] = lambda: None

    def feed(self, make_view: Callable[["Live"], View]) -> None:
        request = self._request
        with ExitStack() as stack:
            stack.enter_context(stopping_on_signals(self._on_signal))
            limits = (request.duration_ns, request.count)
            self._events = api.open_trace(request.filters, request.options, *limits, tell=say)
            live = stack.enter_context(self._events).source
            self._stop_source = live.stop
            control = None
            if request.control:
                control = stack.enter_context(closing(Control(request.control, live)))
            status = Status(live)
            status.say_banner()
            self._view = Several(make_view(live), status)
            try:
                self._announce(live)
                for batch in self._events.batches(request.interval_ns):
                    self._view.add(batch)
                    if control:
                        control.serve(self._obey)
                    if time.monotonic() >= self._stop_at:
                        live.stop()
            except BaseException:
                self._view.abandon()
                raise
            self._view.finish()

    def _announce(self, live: "Live") -> None:
        if path := self._request.ready_file:
            try:
                path.touch()
            except OSError as error:
                raise unwritable(path, error, "ready_file") from None
        if (command := self._command) and time.monotonic() < self._stop_at:

            def on_exit() -> None:
                live.unwatch(command.fd)
                self._stop_at = min(self._stop_at, time.monotonic() + _GRACE_S)

            live.watch(command.fd, on_exit)
            command.start()

    def _on_signal(self, number: int) -> None:
        if self._command:
            if not children_got_it_too(number):
                self._command.send(number)
            self._stop_at = time.monotonic() + _GRACE_S
        else:
            self._stop_at = 0
            self._stop_source()

    def _obey(self, word: str) -> None:
        live = self._events.source
        if word == "dump":
            live.collect()
        else:
            live.switch(word == "enable")
        for batch in live.pending():
            self._view.add(self._events.within_count(batch))
        if word == "dump":
            self._view.dump()
