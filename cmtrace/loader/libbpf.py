"""The default engine: the system's libbpf fits our compiled objects to the running kernel."""

import ctypes
import errno
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from cmtrace.errors import Unavailable
from cmtrace.host import privileges
from cmtrace.host.syscalls import U32, c_struct, libc
from cmtrace.loader import verifier
from cmtrace.loader.bpf import RETURN_ZERO, load_program
from cmtrace.loader.btf import KERNEL_BTF, Kind
from cmtrace.loader.hooks import PROGRAM_TYPES, Hook, attach, refusal, require_kprobes
from cmtrace.loader.maps import Map
from cmtrace.loader.objects import BpfObject

LIBRARY = "libbpf.so.1"
_SIGNATURES: dict[str, tuple[type | None, ...]] = {
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__find_map_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_object__find_program_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_object__next_program": (c_void_p, c_void_p, c_void_p),
    "bpf_map__reuse_fd": (c_int, c_void_p, c_int),
    "bpf_map__set_initial_value": (c_int, c_void_p, c_char_p, c_size_t),
    "bpf_program__set_autoload": (c_int, c_void_p, c_bool),
    "bpf_program__set_attach_target": (c_int, c_void_p, c_int, c_char_p),
    "bpf_program__fd": (c_int, c_void_p),
    "btf__parse_raw_split": (c_void_p, c_char_p, c_void_p),
    "btf__find_by_name_kind": (c_int, c_void_p, c_char_p, U32),
    "btf__type_by_id": (c_void_p, c_void_p, U32),
    "btf__name_by_offset": (c_char_p, c_void_p, U32),
    "btf__free": (None, c_void_p),
    "libbpf_set_print": (c_void_p, c_void_p),
    "libbpf_version_string": (c_char_p,),
}
_WARNING = 0
_TRACE_FENTRY = 24

_warnings: list[str] = []


@ctypes.CFUNCTYPE(c_int, c_int, c_char_p, c_void_p)  # type: ignore[untyped-decorator]
def _keep_warning(level: int, template: bytes, arguments: int) -> int:
    if level == _WARNING:
        size = libc.vasprintf(ctypes.byref(text := c_char_p()), template, c_void_p(arguments))
        if size >= 0:
            _warnings.append((text.value or b"").decode(errors="replace"))
            libc.free(text)
    return 0


@cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(LIBRARY, use_errno=True)
    except OSError:
        old = any(Path("/usr").glob("lib*/libbpf.so.0")) or any(
            Path("/usr").glob("lib/*/libbpf.so.0")
        )
        raise Unavailable(
            f"needs {LIBRARY}" + ", and this host's libbpf is older than 1.0" * old,
            "install libbpf1 (Debian, Ubuntu) or libbpf (Fedora, RHEL)",
        ) from None
    for name, (result, *arguments) in _SIGNATURES.items():
        getattr(loaded, name).restype = result
        getattr(loaded, name).argtypes = arguments
    return loaded


@contextmanager
def keeping_warnings() -> Iterator[list[str]]:
    """Collects what libbpf would print while the block runs."""
    _warnings.clear()
    earlier_printer = library().libbpf_set_print(_keep_warning)
    try:
        yield _warnings
    finally:
        library().libbpf_set_print(earlier_printer)


def require_btf() -> None:
    if not KERNEL_BTF.exists():
        raise Unavailable(
            f"this kernel has no BTF at {KERNEL_BTF}",
            "use a kernel with CONFIG_DEBUG_INFO_BTF, or --engine bcc",
        )


def _try_fentry(number_of: Callable[[str, Kind], int]) -> None:
    """An empty program is refused far sooner than a whole object. Its target does nothing."""
    hook = Hook("fentry", "bpf_fentry_test1")
    try:
        _check((target := number_of(hook.target, Kind.FUNC)) or -errno.ENOENT)
        where = {"expected_attach_type": _TRACE_FENTRY, "attach_btf_id": target}
        program = load_program("feature", PROGRAM_TYPES["fentry"], RETURN_ZERO, **where)
        try:
            os.close(attach(hook, program))
        finally:
            os.close(program)
    except OSError as error:
        raise refusal(Hook("fentry", "programs"), error) from None


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, os.strerror(-result))


# fmt: off
_OpenOptions = c_struct(
    "bpf_object_open_opts", sz=c_size_t, object_name=c_char_p, relaxed_maps=c_bool,
    pin_root_path=c_char_p, removed=U32, kconfig=c_char_p, btf_custom_path=c_char_p,
)
# fmt: on


def _open_options() -> object:
    """libbpf looks in the modules for a type that the kernel lacks, such as MPTCP's, and before
    1.3 it gives up if it may not. Naming the kernel's BTF keeps it from looking."""
    if "CAP_SYS_ADMIN" in privileges.held():
        return None
    options = _OpenOptions(sz=ctypes.sizeof(_OpenOptions), btf_custom_path=bytes(KERNEL_BTF))
    return ctypes.byref(options)


class Libbpf:
    name = "libbpf"

    def __init__(self, number_of: Callable[[str, Kind], int]) -> None:
        """`number_of` finds a type in the kernel's BTF, which is slow to read once more."""
        require_btf()
        self._lib, self._number_of = library(), number_of

    def require(self, hooks: str) -> None:
        if hooks == "fentry":
            _try_fentry(self._number_of)
        elif hooks == "kprobe":
            require_kprobes()

    def load(
        self, source: BpfObject, hooks: Sequence[Hook], maps: Mapping[str, Map], settings: bytes
    ) -> dict[Hook, int | OSError]:
        with keeping_warnings() as warnings:
            try:
                return self._load(source, hooks, maps, settings)
            except OSError as error:
                raise verifier.refusal(source.name, self.name, error, "".join(warnings)) from None

    def _load(
        self, source: BpfObject, hooks: Sequence[Hook], maps: Mapping[str, Map], settings: bytes
    ) -> dict[Hook, int | OSError]:
        lib = self._lib
        handle = lib.bpf_object__open_file(bytes(source.path), _open_options())
        try:
            _check(0 if handle else -ctypes.get_errno())
            for name, shared in maps.items():
                _check(lib.bpf_map__reuse_fd(self._map(handle, name), shared.fd))
            constants = self._map(handle, ".rodata")
            _check(lib.bpf_map__set_initial_value(constants, settings, len(settings)))
            programs = self._choose_programs(handle, hooks)
            _check(lib.bpf_object__load(handle))
            return {
                hook: found if isinstance(found, OSError) else os.dup(lib.bpf_program__fd(found))
                for hook, found in programs.items()
            }
        finally:
            lib.bpf_object__close(handle)

    def _map(self, handle: int, name: str) -> int:
        return int(self._lib.bpf_object__find_map_by_name(handle, name.encode()))

    def _choose_programs(self, handle: int, hooks: Sequence[Hook]) -> dict[Hook, int | OSError]:
        lib, program = self._lib, None
        while program := lib.bpf_object__next_program(handle, program):
            lib.bpf_program__set_autoload(program, False)

        chosen: dict[Hook, int | OSError] = {}
        for hook in hooks:
            program = lib.bpf_object__find_program_by_name(handle, hook.program.encode())
            try:
                if hook.kind in ("fentry", "fexit"):
                    _check(lib.bpf_program__set_attach_target(program, 0, hook.target.encode()))
                _check(lib.bpf_program__set_autoload(program, True))
                chosen[hook] = program
            except OSError as error:
                chosen[hook] = error
        return chosen
