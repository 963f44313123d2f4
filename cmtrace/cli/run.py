"""Feeds a view from the kernel or from recordings, until something ends the run."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from cmtrace import api
from cmtrace.batch import Batch, View
from cmtrace.cli.request import Request
from cmtrace.cli.status import Progress, Status
from cmtrace.command import Command
from cmtrace.control import Control
from cmtrace.errors import BadValue
from cmtrace.output import say, unwritable

if TYPE_CHECKING:
    from cmtrace.live import Live
    from cmtrace.recording.replay import Replay

#: After a command ends, its last connections may still be closing.
_GRACE_S = 0.2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(request: Request, make_view: Callable[["Live | Replay"], View]) -> NoReturn:
    """The view is made once the source works, so that a failed start overwrites nothing."""
    if request.paths:
        sys.exit(_replay(request, make_view))
    run_live(request, make_view)


def run_live(
    request: Request, make_view: Callable[["Live"], View], as_caller: bool = True
) -> NoReturn:
    _clear_ready_file(request.given.get("ready_file"))
    command = None
    if request.command:
        command = Command(request.command, request.data_on_stdout, as_caller)
        request.filters = request.filters.but(pid=(command.pid,))
    try:
        LiveRun(request, command).feed(make_view)
    except BrokenPipeError:
        if not command:
            raise
    finally:
        status = command.finish() if command else 0
    sys.exit(status)


@contextmanager
def _stopping_on_signals(stop: Callable[[int], None]) -> Iterator[None]:
    """A second signal of a kind ends the process, in case its output is blocked."""

    def handle(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop(number)

    earlier = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number, handler in earlier.items():
        if not (number == signal.SIGHUP and handler == signal.SIG_IGN):  # under nohup
            signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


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
    limits = (request.given["duration"], request.given["count"])
    events = api.open_recordings(
        request.paths, request.filters, progress.warn, request.options.private_data, *limits
    )
    with events, closing(progress), _stopping_on_signals(lambda _: events.stop()):
        view = make_view(events.source)
        for batch in events.batches(request.interval_ns):
            with progress.step(batch, events.source.progress):
                view.add(batch)
        progress.close()
        view.finish()
    progress.say_losses()
    return 0


class LiveRun:
    def __init__(self, request: Request, command: Command | None) -> None:
        self._request, self._command = request, command
        self._stop_at = float("inf")
        self._stop_source: Callable[[], None] = lambda: None

    def feed(self, make_view: Callable[["Live"], View]) -> None:
        request, given = self._request, self._request.given
        with ExitStack() as stack:
            stack.enter_context(_stopping_on_signals(self._on_signal))
            limits = (given.get("duration"), given.get("count"))
            self._events = api.open_trace(request.filters, request.options, *limits, tell=say)
            live = stack.enter_context(self._events).source
            self._stop_source = live.stop
            control = None
            if given.get("control"):
                control = stack.enter_context(closing(Control(given["control"], live)))
            self._status = Status(live)
            self._status.say_banner()
            self._view = make_view(live)
            try:
                self._announce(live)
                for batch in self._events.batches(request.interval_ns):
                    self._deliver(batch)
                    if control:
                        control.serve(self._obey)
                    if time.monotonic() >= self._stop_at:
                        live.stop()
            except BaseException:
                self._view.abandon()
                raise
            self._view.finish()
            self._status.say_totals()

    def _announce(self, live: "Live") -> None:
        if path := self._request.given.get("ready_file"):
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
            # The terminal sends its own SIGINT to the whole foreground group.
            if not (number == signal.SIGINT and _in_foreground()):
                self._command.send(number)
            self._stop_at = time.monotonic() + _GRACE_S
        else:
            self._stop_at = 0
            self._stop_source()

    def _deliver(self, batch: Batch) -> None:
        self._view.add(batch)
        self._status.note(batch)

    def _obey(self, word: str) -> None:
        live = self._events.source
        if word == "dump":
            live.collect()
        else:
            live.switch(word == "enable")
        for batch in live.pending():
            self._deliver(self._events.within_count(batch))
        if word == "dump":
            self._view.dump()


def _in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
