"""One object's programs, loaded and attached."""

import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

from cmtrace.errors import Unavailable
from cmtrace.kernel.hooks import Hook, attach, refusal
from cmtrace.kernel.syscalls import Bpf, bpf, buffer, pack

_PROGRAM_INFO = struct.Struct("192xQQQ")


class Runs(NamedTuple):
    """The kernel's figures. It keeps the first two only while BPF statistics are on."""

    time_ns: int
    runs: int
    missed: int


class Probes:
    def __init__(self, programs: dict[Hook, int | OSError]) -> None:
        self._outcomes = programs
        self._programs = {hook: fd for hook, fd in programs.items() if isinstance(fd, int)}
        self._links: list[int] = []
        self.attached: list[Hook] = []
        #: The optional hooks that this kernel lacks.
        self.skipped: dict[Hook, Unavailable] = {}

    def attach(self, hooks: Iterable[Hook]) -> None:
        for hook in hooks:
            if hook.spare:
                if not (failed := [each for each in self.skipped if each.target == hook.target]):
                    continue
                del self.skipped[failed[0]]
            try:
                if isinstance(program := self._outcomes[hook], OSError):
                    raise program
                if hook.kind != "request":
                    self._links.append(attach(hook, program))
                    self.attached.append(hook)
            except OSError as error:
                if hook.without is None:
                    raise refusal(hook, error) from None
                self.skipped[hook] = refusal(hook, error)

    def request(self, hook: Hook, *arguments: int) -> None:
        context = pack(f"{len(arguments)}Q", *arguments)
        bpf(Bpf.PROG_TEST_RUN, "I36xI4xQ24x", self._programs[hook], len(context), context)

    def runs(self) -> dict[Hook, Runs]:
        figures = {}
        for hook in self.attached:
            info = buffer(_PROGRAM_INFO.size)
            bpf(Bpf.OBJ_GET_INFO_BY_FD, "IIQ", self._programs[hook], len(info), info)
            figures[hook] = Runs(*_PROGRAM_INFO.unpack(info))
        return figures

    def close(self) -> None:
        for fd in (*reversed(self._links), *self._programs.values()):
            os.close(fd)
        self._links, self._programs, self.attached = [], {}, []
