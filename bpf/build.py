"""Compiles bpf/*.bpf.c into the package. Hatch runs it; so can you, after editing the C."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).resolve().parent
OUTPUT = SOURCES.parent / "cmtrace" / "_bpf"
#: The protocol, the machine, and whether it has plain loads: bpf/engine.h. No arm64 kernel that is
#: tested has those, and RDMA's connections are too few to gain by them.
OBJECTS = [
    ("tcp", "x86_64", True),
    *product(("tcp", "rdma"), ("x86_64", "aarch64"), [False]),
]
# The last two are the kernel's own. READ() takes a field's address before its pointer is tested,
# from which a compiler would conclude that the pointer is never NULL.
FLAGS = (
    "-target bpfel-freestanding -mcpu=v3 -O2 -g -Wall -Wextra -Werror -Wno-unused-parameter "
    "-fno-sanitize=undefined -fno-asynchronous-unwind-tables -fno-unwind-tables "
    "-fno-delete-null-pointer-checks -fno-strict-aliasing"
)


def compile_object(protocol: str, machine: str, plain_loads: bool) -> None:
    name = f"{protocol}{'.plain' * plain_loads}.{machine}.o"
    with TemporaryDirectory() as scratch:
        # Zig keeps a cache in the home directory, which a build may not have.
        caches = {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch}
        command = [sys.executable, "-m", "ziglang", "cc", *FLAGS.split()]
        command += [f"-DMACHINE_{machine}", "-I.", f"-fdebug-prefix-map={SOURCES}=bpf"]
        command += ["-DPLAIN_LOADS"] * plain_loads
        command += ["-c", f"{protocol}.bpf.c", "-o", f"{scratch}/{name}"]
        subprocess.run(command, check=True, cwd=SOURCES, env=os.environ | caches)
        shutil.move(f"{scratch}/{name}", OUTPUT / name)


def build() -> None:
    # The BCC engine compiles the sources where it runs, so they ship too.
    only_c = shutil.ignore_patterns("*.py", "__pycache__")
    shutil.copytree(SOURCES, OUTPUT / "src", ignore=only_c, dirs_exist_ok=True)
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(compile_object, *each) for each in OBJECTS]
    for job in jobs:
        job.result()


class CompileBpf(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        shutil.rmtree(OUTPUT, ignore_errors=True)
        build()


if __name__ == "__main__":
    build()
