"""One object's programs, loaded and attached."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple
lazy from concurrent.futures import ThreadPoolExecutor  # it brings logging, which slows a start

from cmtrace.errors import Unavailable, descriptor_shortage
from cmtrace.host import modules
from cmtrace.host.blind_spots import BlindSpot
from cmtrace.loader.bpf import program_info, run_program
from cmtrace.loader.hooks import Hook, attach, attach_at, refusal


class Runs(NamedTuple):
    """The kernel's figures. It keeps the first two only while BPF statistics are on."""

    time_ns: int
    runs: int
    missed: int


class Probes:
    def __init__(self, loader: Callable[[Sequence[Hook]], dict[Hook, int | OSError]]) -> None:
        self._loader = loader
        #: Each hook's program, or why it has none.
        self._programs: dict[Hook, int | OSError] = {}
        self._links: list[tuple[Hook, int]] = []
        #: The optional hooks that this kernel lacks, but for those of modules that are not loaded.
        self.skipped: dict[Hook, Unavailable] = {}

    @property
    def attached(self) -> list[Hook]:
        return list(dict.fromkeys(hook for hook, _ in self._links))

    def load(self, hooks: Sequence[Hook]) -> None:
        if missing := [hook for hook in hooks if not isinstance(self._programs.get(hook), int)]:
            self._programs |= self._loader(missing)

    def attach(self, hooks: Sequence[Hook]) -> None:
        failed: dict[Hook, Unavailable] = {}
        for hook in hooks:
            if hook.spare_for:
                if not (needy := [each for each in failed if each.target == hook.spare_for]):
                    continue
                del failed[needy[0]]
            try:
                program = self._program(hook)
                if hook.kind != "request":
                    self._links.append((hook, attach(hook, program)))
            except OSError as error:
                if hook.without is None or descriptor_shortage(error):
                    raise refusal(hook, error) from None
                failed[hook] = refusal(hook, error)
        for hook, reason in failed.items():
            if not hook.module or modules.instance(hook.module):
                self.skipped[hook] = reason

    def attach_at(self, hook: Hook, address: int) -> None:
        """Has an attached kprobe's program run at this instruction too."""
        self._links.append((hook, attach_at(address, self._program(hook))))

    def detach(self, hooks: Collection[Hook]) -> None:
        for link in reversed([link for link in self._links if link[0] in hooks]):
            self._links.remove(link)
            os.close(link[1])

    def detach_at_once(self) -> None:
        """In no order. Each waits for the kernel's readers to leave, and the waits can overlap."""
        links, self._links = self._links, []
        with ThreadPoolExecutor(len(links) or 1) as pool:
            for _, link in links:
                with suppress(RuntimeError):  # no more threads: those that exist close it
                    pool.submit(os.close, link)

    def hook_module(self, name: str, hooks: Sequence[Hook]) -> None:
        """Attaches those of the hooks that are in a module which has just been loaded. A kprobe
        from an earlier load of it is dead."""
        own = [hook for hook in hooks if hook.module == name]
        self.skipped = {hook: why for hook, why in self.skipped.items() if hook not in own}
        self.load(own)
        self.detach(own)
        self.attach(own)

    def blind_spots(self) -> list[BlindSpot]:
        """One for each thing that goes unseen, however many hooks it takes."""
        spots = {
            hook.without: BlindSpot(hook.target, why.reason, hook.without or "", why.remedy)
            for hook, why in self.skipped.items()
        }
        return list(spots.values())

    def request(self, hook: Hook, *arguments: int) -> None:
        run_program(self._program(hook), *arguments)

    def runs(self) -> dict[Hook, Runs]:
        infos = {hook: program_info(self._program(hook)) for hook in self.attached}
        return {
            hook: Runs(info.run_time_ns, info.run_cnt, info.recursion_misses)
            for hook, info in infos.items()
        }

    def close(self) -> None:
        self.detach(self.attached)
        while self._programs:
            if isinstance(program := self._programs.popitem()[1], int):
                os.close(program)

    def _program(self, hook: Hook) -> int:
        if isinstance(program := self._programs[hook], OSError):
            raise program
        return program
