"""What each guest runs. docs/kernels.md shows the same, and a test keeps the two in step."""

from typing import NamedTuple

from tests.guest.systems import SYSTEMS

#: Each of these takes seconds to start a tracer of its own, where the scenarios share one.
_OWN_TRACERS = ("counting", "data_path", "hosts", "owners")
_APART = ("filters", "first_example", *_OWN_TRACERS)


def _files(*names):
    return [f"tests/live/test_{name}.py" for name in names]


#: pytest's arguments for each suite. A boot runs its suites in this order, each in a process of its
#: own: the first need modules that are not loaded, and the last leaves the kernel locked down.
SUITES = {
    "modules": _files("modules"),
    "readme": _files("readme"),
    "bcc": _files("bcc"),
    "capabilities": _files("capabilities"),
    "example": _files("first_example"),
    "filters": _files("filters"),
    "owners": _files(*_OWN_TRACERS),
    "scenarios": ["tests/live", *(f"--ignore={file}" for file in _files(*_APART))],
    "concurrency": _files("concurrency"),
    "preemption": _files("preemption"),
    "load": _files("loading"),
    "rdma": ["tests/rdma"],
    "lockdown": _files("lockdown"),
}


class Boot(NamedTuple):
    system: str
    #: Each suite, with the kinds of hook to run it with if it takes any.
    suites: dict[str, str]
    cpus: int = 1
    kernel_flags: str = ""

    @property
    def name(self):
        return f"{self.system}-{next(iter(self.suites))}"

    def runs(self, everything):
        """pytest's arguments for each suite."""
        extent = "--all" if everything else f"--turn={list(SYSTEMS).index(self.system)}"
        return {
            name: [*paths, extent, f"--hooks={self.suites[name] or 'kprobe'}"]
            for name, paths in SUITES.items()
            if name in self.suites
        }


FUNCTIONS = "fentry,kprobe"
PREEMPT = "preempt=full"

#: The longest come first, so that the cores finish together.
CI = [
    Boot("newest", {"scenarios": "bcc", "example": "fentry", "load": "", "rdma": ""}),
    Boot("6.1", {"scenarios": "fentry", "example": "bcc", "filters": "fentry", "load": ""}),
    Boot("6.12", {"scenarios": "kprobe", "example": "fentry", "owners": "kprobe", "load": ""}),
    Boot("6.1", {"readme": "", "bcc": "", "capabilities": ""}),
    Boot("6.12", {"concurrency": FUNCTIONS, "modules": "fentry", "lockdown": ""}, cpus=2),
    Boot("newest", {"preemption": FUNCTIONS}, cpus=2, kernel_flags=PREEMPT),
]


def _whole(system):
    # Linux 6.1 has no fentry on arm64.
    x86 = SYSTEMS[system].architecture == "amd64"
    functions = f"{FUNCTIONS},bcc" if x86 else "kprobe,bcc"
    yield Boot(system, {"load": "", "rdma": "", "lockdown": ""})
    yield Boot(system, dict.fromkeys(("scenarios", "filters", "owners"), functions))
    once = {"readme": "", "bcc": ""} | ({"capabilities": ""} if x86 else {})
    yield Boot(system, {"modules": functions, "example": f"{functions},syscall,tracepoint"} | once)
    yield Boot(system, {"concurrency": functions}, cpus=2)
    if system == "newest":
        yield Boot(system, {"preemption": functions}, cpus=2, kernel_flags=PREEMPT)


ALL = [boot for name, system in SYSTEMS.items() if system.boots for boot in _whole(name)]

#: Each BCC with the headers of another system's kernel, as backports pair them.
MIXED_BCC = [("6.1", "6.12"), ("6.12", "newest"), ("bullseye", "6.1")]
