"""What each guest runs. docs/kernels.md shows the same, and a test keeps the two in step."""

from typing import NamedTuple

from tests.guest.systems import SYSTEMS

#: pytest's arguments for each suite. A boot runs its suites in this order, each in a process of its
#: own: the first needs modules that are not loaded, and the last leaves the kernel locked down.
SUITES = {
    "modules": "tests/live/test_modules.py",
    "readme": "tests/live/test_readme.py",
    "bcc": "tests/live/test_bcc.py",
    "capabilities": "tests/live/test_capabilities.py",
    "first example": "tests/live/test_first_example.py",
    "scenarios": "tests/live",
    "concurrency": "tests/live/test_concurrency.py",
    "preemption": "tests/live/test_preemption.py",
    "load": "tests/live/test_loading.py",
    "rdma": "tests/rdma",
    "lockdown": "tests/live/test_lockdown.py",
}


class Boot(NamedTuple):
    system: str
    #: Each suite, with the kinds of hook to run it with if it takes any.
    suites: dict[str, str]
    cpus: int = 1
    kernel_flags: str = ""

    @property
    def name(self):
        return f"{self.system}-{next(iter(self.suites)).replace(' ', '-')}"

    def runs(self, everything):
        """pytest's arguments for each suite."""
        extent = "--all" if everything else f"--turn={list(SYSTEMS).index(self.system)}"
        return {
            name: [path, extent, f"--hooks={self.suites[name] or 'kprobe'}"]
            for name, path in SUITES.items()
            if name in self.suites
        }


FUNCTIONS = "fentry,kprobe"
PREEMPT = "preempt=full"

#: The longest come first, so that the cores finish together.
CI = [
    Boot("6.1", {"scenarios": "fentry", "first example": "bcc", "load": "", "rdma": ""}),
    Boot("newest", {"scenarios": "bcc", "first example": "fentry", "load": ""}),
    Boot("6.12", {"scenarios": "kprobe", "modules": FUNCTIONS, "load": "", "lockdown": ""}),
    Boot("6.1", {"readme": "", "bcc": "", "capabilities": ""}),
    Boot("6.12", {"concurrency": FUNCTIONS}, cpus=2),
    Boot("newest", {"preemption": FUNCTIONS}, cpus=2, kernel_flags=PREEMPT),
]


def _whole(system):
    # Linux 6.1 on arm64 has no fentry, and cannot change its preemption at boot.
    x86 = SYSTEMS[system].architecture == "amd64"
    functions = f"{FUNCTIONS},bcc" if x86 else "kprobe,bcc"
    yield Boot(system, {"scenarios": functions})
    yield Boot(system, {"load": "", "rdma": "", "lockdown": ""})
    once = {"readme": "", "bcc": ""} | ({"capabilities": ""} if x86 else {})
    yield Boot(system, {"modules": functions, "first example": "syscall,tracepoint"} | once)
    yield Boot(system, {"concurrency": functions}, cpus=2)
    if system == "newest":
        yield Boot(system, {"preemption": functions}, cpus=2, kernel_flags=PREEMPT)


ALL = [boot for name, system in SYSTEMS.items() if system.boots for boot in _whole(name)]

#: Each BCC with the headers of another system's kernel, as backports pair them.
MIXED_BCC = [("6.1", "6.12"), ("6.12", "newest"), ("bullseye", "6.1")]
