"""The engine for kernels without BTF: BCC compiles the same source against the kernel's headers.

The compiler runs in a process of its own, so its memory is returned, and its output is cached.
"""

import ctypes
import hashlib
import json
import os
import shlex
import struct
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from cmtrace.errors import Unavailable
from cmtrace.host.syscalls import MACHINE
from cmtrace.loader import bcc_compiler, verifier
from cmtrace.loader.bpf import INSTRUCTION_BYTES, load_program, verifier_log
from cmtrace.loader.btf import MapDefinition
from cmtrace.loader.hooks import PROGRAM_TYPES, Hook, require_kprobes
from cmtrace.loader.maps import ARRAY, READ_ONLY_FOR_PROGRAMS, Map
from cmtrace.loader.objects import DIRECTORY, BpfObject

SOURCES = DIRECTORY / "src"
CACHE = Path(os.environ.get("CACHE_DIRECTORY", "/var/cache/cmtrace"))
#: A virtual environment cannot import the distribution's binding; its own Python can.
PYTHONS = ("/usr/bin/python3", "/usr/libexec/platform-python", sys.executable)
_LOAD_IMM64 = 0x18


def headers() -> Path:
    release = os.uname().release
    directory = Path(os.environ.get("BCC_KERNEL_SOURCE", f"/lib/modules/{release}/build"))
    # BCC unpacks the kernel's own copy where there is one.
    for place in (directory, Path("/sys/kernel/kheaders.tar.xz")):
        if place.exists():
            return place
    raise Unavailable(
        f"BCC needs this kernel's headers, and {directory} has none",
        f"install linux-headers-{release} (Debian, Ubuntu) or kernel-devel (Fedora, RHEL)",
    )


def _flags(source: BpfObject) -> list[str]:
    flags = ["-DENGINE_BCC", f"-DMACHINE_{MACHINE}", f"-I{SOURCES}", "-w", "-g0"]
    flags += ["-fms-extensions"]  # Linux 6.19 needs it, and older BCCs do not pass it
    flags += ["-fno-delete-null-pointer-checks", "-fno-strict-aliasing"]  # bpf/build.py says why
    map_names = [*source.types.maps(), "settings"]
    flags += [f"-DMAP_ID_{name}={number}" for number, name in enumerate(map_names)]
    return flags + shlex.split(os.environ.get("CMTRACE_BCC_FLAGS", ""))


def compiler_request(source: BpfObject, programs: list[str]) -> str:
    wrappers = [f"int {each}(void *ctx) {{ return run_{each}(ctx); }}" for each in programs]
    text = "\n".join([f'#include "{source.name}.bpf.c"', *wrappers])
    return json.dumps({"text": text, "flags": _flags(source), "programs": programs})


def _run_compiler(request: str = '{"programs": []}') -> dict[str, str]:
    """With no programs, this only checks that the binding is there."""
    for python in filter(os.path.exists, PYTHONS):
        command = [python, "-I", bcc_compiler.__file__]
        result = subprocess.run(
            command, input=request, capture_output=True, text=True, errors="replace"
        )
        if result.returncode == 0:
            # BCC prints its own remarks there too.
            return dict(json.loads(result.stdout.splitlines()[-1]))
        if result.returncode != bcc_compiler.NO_BINDING:
            lines = result.stderr.splitlines()
            said = [line for line in lines if "error" in line][:3] or lines[-3:]
            remedy = f"check that {headers()} holds this kernel's headers, and try a newer BCC"
            raise Unavailable("BCC cannot compile the probes", "\n  ".join([remedy, *said]))
    raise Unavailable(
        "needs BCC's Python binding",
        "install python3-bpfcc (Debian, Ubuntu) or python3-bcc (Fedora, RHEL); "
        "`bcc` on PyPI is something else",
    )


def _cache_file(name: str, flags: list[str]) -> Path | None:
    """None unless only we can write there: the file holds code for the kernel."""
    try:
        CACHE.mkdir(mode=0o700, exist_ok=True)
        status = CACHE.stat()
    except OSError:
        return None
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        return None
    place = headers().resolve()
    # The kernel's own copy of its headers has the same path for every kernel.
    version = int(place.stat().st_mtime) if place.is_dir() else os.uname()[2:]
    digest = hashlib.sha256(repr((place, version, flags)).encode())
    for source in sorted(SOURCES.rglob("*.[ch]")):
        digest.update(source.read_bytes())
    return CACHE / f"{name}-{digest.hexdigest()[:32]}.json"


def compile_hooks(
    source: BpfObject, hooks: Sequence[Hook], tell: Callable[[str], None]
) -> dict[str, str]:
    """Each program's instructions, from the cache where they are in it."""
    programs = dict.fromkeys(hook.program for hook in hooks)
    cache, compiled = _cache_file(source.name, _flags(source)), {}
    if cache:
        with suppress(OSError, ValueError):
            compiled = json.loads(cache.read_text())

    if missing := [program for program in programs if program not in compiled]:
        kept = f"; they are kept in {CACHE}" if cache else ""
        tell(f"compiling the {source.name} probes with BCC, which can take a minute{kept}")
        compiled |= _run_compiler(compiler_request(source, missing))
        if cache:
            with suppress(OSError), TemporaryDirectory(dir=CACHE) as folder:
                draft = Path(folder, cache.name)
                draft.write_text(json.dumps(compiled))
                draft.replace(cache)
    return compiled


def _link(code: bytes, descriptors: list[int]) -> bytes:
    """Replaces each MAP_ID_ with its map's descriptor."""
    linked = bytearray(code)
    for at in range(0, len(code), INSTRUCTION_BYTES):
        if code[at] == _LOAD_IMM64 and code[at + 1] >> 4:
            struct.pack_into(
                "i", linked, at + 4, descriptors[struct.unpack_from("i", code, at + 4)[0]]
            )
    return bytes(linked)


class Bcc:
    name = "BCC"

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        try:
            headers()
        except Unavailable as no_headers:
            try:
                _run_compiler()
            except Unavailable as no_binding:
                reason = f"{no_binding.reason}, and this kernel's headers"
                raise Unavailable(reason, f"{no_headers.remedy}; {no_binding.remedy}") from None
            raise

    def require(self, hooks: str) -> None:
        if hooks == "fentry":
            raise Unavailable("the BCC engine has no fentry hooks", "use --hooks kprobe")
        if hooks == "kprobe":
            require_kprobes()

    def load(
        self, source: BpfObject, hooks: Sequence[Hook], maps: Mapping[str, Map], settings: bytes
    ) -> dict[Hook, int | OSError]:
        compiled = compile_hooks(source, hooks, self._tell)
        definition = MapDefinition(ARRAY, 1, ctypes.c_uint32, source.types.struct("settings"))
        # Frozen, so that the verifier takes the settings as constants, as it does with libbpf.
        with closing(Map("settings", definition, READ_ONLY_FOR_PROGRAMS)) as constants:
            constants.store(0, settings)
            constants.freeze()
            descriptors = [each.fd for each in (*maps.values(), constants)]
            programs: dict[Hook, int] = {}
            for hook in hooks:
                code = _link(bytes.fromhex(compiled[hook.program]), descriptors)
                try:
                    programs[hook] = load_program(hook.program, PROGRAM_TYPES[hook.kind], code)
                except OSError as error:
                    for loaded in programs.values():
                        os.close(loaded)
                    log = verifier_log(PROGRAM_TYPES[hook.kind], code)
                    log = f"{hook.program}: {error.strerror}\n{log}"
                    raise verifier.refusal(source.name, self.name, error, log) from None
        return dict(programs)
