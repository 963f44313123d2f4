"""A kernel whose maps take all their memory at the start, and may count it as locked."""

import re
from pathlib import Path

import pytest

from tests.live.program import flags

pytestmark = [pytest.mark.kernel_lacks("growing_maps"), pytest.mark.guest_only]

MIB = 1 << 20


def bytes_of_maps(pid):
    """A map that is mapped into memory has further descriptors."""
    infos = "".join(file.read_text() for file in Path(f"/proc/{pid}/fdinfo").glob("*"))
    return sum(
        int(size) for size, _ in set(re.findall(r"memlock:\s+(\d+)\nmap_id:\s+(\d+)", infos))
    )


@pytest.mark.whole_matrix
def test_the_maps_are_modest_and_a_command_keeps_its_own_limit(program, how):
    command = ["sh", "-c", "echo limit $(ulimit -l); exec sleep 600"]
    limited = ["prlimit", "--memlock=65536"]
    tracer = program.start(*flags(how), prefix=limited, command=command)
    tracer.saying("limit 64\n")
    taken = bytes_of_maps(tracer.pid)
    print(f"the maps take {taken / MIB:.1f} MiB")
    assert 40 * MIB < taken < 85 * MIB
    tracer.process.terminate()


@pytest.mark.whole_matrix
def test_the_room_of_a_newer_kernel_can_be_asked_for(program, how):
    tracer = program.start(*flags(how), "--max-connections", 262_144)
    assert bytes_of_maps(tracer.pid) > 110 * MIB
