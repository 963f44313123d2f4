"""Compiles launcher/*.c into static programs, which run on any Linux."""

import os
import subprocess
import sys
from pathlib import Path

from package.debian import CACHE

SOURCES = Path(__file__).with_name("launcher")
_FLAGS = "-static -Os -s -Wall -Wextra -Werror"


def compile_program(machine: str, output: Path, *arguments: str | Path) -> None:
    # Zig first compiles musl, which is worth keeping.
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(CACHE / "zig"))
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-musl"]
    command = [*compiler, *_FLAGS.split(), "-o", output, *arguments]
    subprocess.run(command, check=True, cwd=SOURCES, env=os.environ | caches)
