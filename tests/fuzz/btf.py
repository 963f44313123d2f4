"""Fuzzes the BTF parser. Any error but its own refusal is a finding, as is a slow input.

pip install atheris
python -m tests.fuzz.btf -max_total_time=600
"""

from contextlib import suppress

import atheris

with atheris.instrument_imports(include=["cmtrace.loader"]):
    from cmtrace.errors import Unavailable
    from cmtrace.loader import btf
    from cmtrace.loader.objects import DIRECTORY

from tests.fuzz.running import fuzz
from tests.unit.btf_samples import elf, questions, section


def parse(data):
    """An input is an object, or only its types, so that these can change their length."""
    with suppress(Unavailable):
        types = btf.Btf(data if data.startswith(b"\x7f") else elf(data))
        for question in questions(types):
            with suppress(Unavailable):
                question()


if __name__ == "__main__":
    ours = [btf._elf_section(path.read_bytes(), ".BTF") for path in DIRECTORY.glob("*.x86_64.o")]
    fuzz(parse, [section(), elf(section()), *ours])
