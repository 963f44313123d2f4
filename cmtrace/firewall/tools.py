"""Runs the programs that list a ruleset, in the calling thread's namespace."""

import subprocess

from cmtrace.firewall.finding import Unreadable
from cmtrace.host import programs
from cmtrace.model.text import printable

PATIENCE_S = 30


class Tools:
    def __init__(self) -> None:
        self._running: subprocess.Popen[bytes] | None = None
        self._stopped = False

    def run(self, name: str, *arguments: str) -> str:
        if not (path := programs.find(name)):
            raise Unreadable(printable(programs.why_not_found(name)))
        try:
            # A session of its own keeps Ctrl-C from it: the last events still want their rules.
            process = self._running = subprocess.Popen(
                [path, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise Unreadable(f"{name} cannot be run ({error.strerror})") from None
        with process:
            if self._stopped:
                process.kill()
            try:
                output, errors = process.communicate(timeout=PATIENCE_S)
            except subprocess.TimeoutExpired:
                process.kill()
                raise Unreadable(f"{name} took over {PATIENCE_S} s") from None
            finally:
                self._running = None
        if process.returncode:
            complaint = errors.decode(errors="replace").strip().partition("\n")[0][:200]
            raise Unreadable(f"{name} failed ({printable(complaint) or process.returncode})")
        return output.decode(errors="replace")

    def stop(self) -> None:
        """From any thread."""
        self._stopped = True
        if process := self._running:
            process.kill()
