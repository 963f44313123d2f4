"""What each guest runs. docs/kernels.md shows the same, and a test keeps the two in step."""

from typing import NamedTuple

from tests.guest.systems import SYSTEMS

#: Each of these takes seconds to start a tracer of its own, where the scenarios share one.
_OWN_TRACERS = ("counting", "data_path", "hosts", "owners")
_APART = ("filters", "first_example", *_OWN_TRACERS)
#: The systems that share CI's work. tests/conftest.py takes the last to have the oldest kernel.
_TURNS = ("6.1", "6.12", "newest", "5.10")


def _files(*names):
    return [f"tests/live/test_{name}.py" for name in names]


#: pytest's arguments for each suite. A boot runs its suites in this order, each in a process of its
#: own: the first need modules that are not loaded, and the last leaves the kernel locked down.
SUITES = {
    "modules": _files("modules"),
    "readme": _files("readme"),
    "bcc": [*_files("bcc"), "-k", "not compiles_here"],
    "compile": [*_files("bcc"), "-k", "compiles_here"],
    "capabilities": _files("capabilities"),
    "example": _files("first_example"),
    "filters": _files("filters"),
    "owners": _files(*_OWN_TRACERS),
    "mptcp": [*_files("lifecycle"), "-k", "mptcp"],
    "scenarios": ["tests/live", "--spread", *(f"--ignore={file}" for file in _files(*_APART))],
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
    #: Otherwise it runs its share of the scenarios and of the loads.
    thorough: bool = False

    @property
    def name(self):
        return "-".join([self.system, next(iter(self.suites)), *["all"] * self.thorough])

    @property
    def may_use_bcc(self):
        return any(name != "scenarios" or "bcc" in kinds for name, kinds in self.suites.items())

    def runs(self):
        """pytest's arguments for each suite."""
        extent = "--all" if self.thorough else f"--turn={_TURNS.index(self.system)}"
        return {
            name: [*paths, extent, f"--hooks={self.suites[name] or 'kprobe'}"]
            for name, paths in SUITES.items()
            if name in self.suites
        }


EVERY_KIND = "fentry,kprobe,bcc"
PREEMPT = "preempt=full"

#: The longest come first, so that the cores finish together.
CI = [
    Boot("6.1", {"scenarios": "fentry", "example": "bcc", "load": ""}),
    Boot("newest", {"scenarios": "bcc", "load": ""}),
    Boot("6.12", {"scenarios": "kprobe", "load": ""}),
    Boot("6.12", {"rdma": ""}),
    Boot("5.10", {"scenarios": "fentry"}),
    Boot("6.12", {"concurrency": "kprobe"}, cpus=2),
]

#: What --all adds. Linux 6.1 has no fentry on arm64.
MORE = [
    Boot(system, suites, thorough=True)
    for system, suites in (
        ("arm64", {"example": "kprobe,bcc", "readme": "", "scenarios": "kprobe", "rdma": ""}),
        ("6.1", {"load": "", "rdma": ""}),
        ("6.12", {"load": "", "example": "fentry"}),
        ("newest", {"load": "", "rdma": ""}),
        ("arm64", {"load": ""}),
        ("5.10", {"scenarios": EVERY_KIND, "example": "fentry,bcc"}),
        ("6.1", {"compile": "", "modules": "kprobe,bcc", "scenarios": EVERY_KIND}),
        ("6.12", {"scenarios": EVERY_KIND, "modules": "fentry", "filters": "fentry"}),
        ("newest", {"scenarios": EVERY_KIND, "example": "fentry"}),
        ("6.1", {"capabilities": "", "owners": "kprobe", "filters": "kprobe"}),
        ("6.1", {"readme": "", "bcc": ""}),
        ("newest", {"mptcp": "syscall,tracepoint"}),
    )
]
MORE += [
    # There a kretprobe follows one call for each possible CPU, and perftest makes two at once.
    Boot("5.10", {"load": "", "rdma": ""}, kernel_flags="possible_cpus=4", thorough=True),
    Boot("6.12", {"concurrency": "fentry", "modules": "kprobe", "lockdown": ""}, 2, thorough=True),
    Boot("newest", {"preemption": "fentry,kprobe"}, cpus=2, kernel_flags=PREEMPT, thorough=True),
]

#: Each BCC with the headers of another system's kernel, as backports pair them.
MIXED_BCC = [("6.1", "6.12"), ("6.12", "newest"), ("bullseye", "6.1")]


def table():
    """As Markdown: for each suite and system, the kinds of hook. Those that CI runs are bold."""

    def cell(suite, system):
        def kinds(boots):
            runs = [each.suites.get(suite) for each in boots if each.system == system]
            return [kind or "yes" for run in runs if run is not None for kind in run.split(",")]

        more = [kind for kind in kinds(MORE) if kind not in kinds(CI)]
        return ", ".join([*(f"**{kind}**" for kind in kinds(CI)), *more])

    names = [name for name, system in SYSTEMS.items() if system.runs_tests]
    rows = [["Suite", *(f"`{name}`" for name in names)]]
    rows += [[f"`{suite}`", *(cell(suite, name) for name in names)] for suite in SUITES]
    heading, *lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *lines])
