"""The folder that every package holds: cmtrace with Debian's Python, libbpf and C library."""

import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from package import debian, launchers, licences, wheels
from package.debian import PYTHON, PYTHON_SUITE, PYTHON_VERSION

REPOSITORY = Path(__file__).resolve().parents[1]
#: Their licences go into the bundle. base-files has the texts that the others refer to.
_PACKAGES = f"""
    base-files libbpf1 libbz2-1.0 libc6 libelf1t64 libexpat1 libffi8 libgcc-s1 liblzma5
    lib{PYTHON}-minimal lib{PYTHON}-stdlib libssl3t64 libzstd-dev libzstd1 {PYTHON}-minimal
    zlib1g
"""
#: Opened by name: libbpf by cmtrace, libgcc_s as a thread exits, and the rest by a host's NSS
#: modules, which must not get the host's copies beside the bundle's C library.
_OPENED = """
    libbpf.so.1 libgcc_s.so.1 libdl.so.2 libpthread.so.0 libresolv.so.2 librt.so.1 libutil.so.1
"""
_UNUSED_MODULES = """
    _curses* _dbm* _hashlib* _pyrepl _sqlite3* _test* _uuid* _xx* xx* readline* config-* curses dbm
    pydoc* sitecustomize.py sqlite3 test turtle* unittest venv xmlrpc
"""
_HOSTS_PRELOADS = b"/etc/ld.so.preload"


class Bundle(NamedTuple):
    architecture: str
    #: Its own scratch folder.
    work: Path

    @property
    def machine(self) -> str:
        return debian.MACHINES[self.architecture]

    @property
    def root(self) -> Path:
        return self.work / "bundle"

    @property
    def debian_root(self) -> Path:
        return self.work / "debian"

    @property
    def debian_libraries(self) -> Path:
        return self.debian_root / f"usr/lib/{self.machine}-linux-gnu"

    @property
    def modules(self) -> Path:
        return self.root / "lib" / PYTHON

    @property
    def site(self) -> Path:
        return self.root / "lib/python3/dist-packages"

    def install(self, root: Path) -> None:
        """As /usr/bin/cmtrace."""
        shutil.copytree(self.root, root / "usr/lib/cmtrace")
        (root / "usr/bin").mkdir()
        (root / "usr/bin/cmtrace").symlink_to("../lib/cmtrace/bin/cmtrace")


def _add_python(bundle: Bundle) -> None:
    shutil.copy(bundle.debian_root / "usr/bin" / PYTHON, bundle.root / "libexec/python")
    unused = shutil.ignore_patterns(*_UNUSED_MODULES.split())
    shutil.copytree(bundle.debian_root / "usr/lib" / PYTHON, bundle.modules, ignore=unused)
    shutil.copy(launchers.SOURCES / "sitecustomize.py", bundle.modules)


def _add_cmtrace(bundle: Bundle) -> None:
    needed = [each for each in metadata.requires("cmtrace") or () if "extra ==" not in each]
    names = [re.split(r"[^\w-]", each)[0] for each in needed]
    wheels.install(wheels.as_installed(names), PYTHON_VERSION, bundle.machine, bundle.site)
    shutil.rmtree(bundle.site / "bin")
    others = [f"*.{each}.o" for each in debian.MACHINES.values() if each != bundle.machine]
    unused = shutil.ignore_patterns("__pycache__", *others)
    shutil.copytree(REPOSITORY / "cmtrace", bundle.site / "cmtrace", ignore=unused)


def _needs(program: Path) -> list[str]:
    dynamic = subprocess.check_output(["readelf", "--dynamic", program], text=True)
    return re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic)


def _add_libraries(bundle: Bundle) -> None:
    (loader,) = bundle.debian_libraries.glob("ld-linux-*")
    # What a host preloads into every program was built for its own C library.
    no_file = b"/dev/null/".ljust(len(_HOSTS_PRELOADS), b"x")
    (bundle.root / "libexec/cmtrace").write_bytes(
        loader.read_bytes().replace(_HOSTS_PRELOADS, no_file)
    )

    programs = [bundle.root / "libexec/python", *bundle.root.rglob("*.so")]
    wanted = [*_OPENED.split(), *(name for each in programs for name in _needs(each))]
    for name in wanted:  # which grows
        if name != loader.name and not (copy := bundle.root / "lib" / name).exists():
            shutil.copy(bundle.debian_libraries / name, copy)
            wanted += _needs(copy)


def _set_modes(root: Path) -> None:
    for path in (root, *root.rglob("*")):
        runs = path.is_dir() or path.parent in (root / "bin", root / "libexec")
        path.chmod(0o755 if runs else 0o644)


def gather(architecture: str, work: Path) -> Bundle:
    """It runs as it is, but slowly until `compile_python`."""
    bundle = Bundle(architecture, work)
    for folder in (bundle.debian_root, bundle.root / "bin", bundle.root / "libexec"):
        folder.mkdir(parents=True)
    archive = debian.archive(PYTHON_SUITE, architecture)
    # libgcc's licence is in a package that is named after the compiler's version.
    gcc = [name for name in archive.dependencies("libgcc-s1") if name.startswith("gcc-")]
    packages = [f"{name}={archive.version(name)}" for name in (*_PACKAGES.split(), *gcc)]
    archive.unpack(packages, bundle.debian_root)

    _add_python(bundle)
    _add_cmtrace(bundle)
    _add_libraries(bundle)
    launchers.compile_program(bundle.machine, bundle.root / "bin/cmtrace", "installed.c")
    shutil.copy(bundle.root / "bin/cmtrace", bundle.root / "bin/python3")
    text = licences.gather(REPOSITORY / "LICENSE", packages, bundle.debian_root, bundle.site)
    (bundle.root / "LICENSES").write_text(text)
    _set_modes(bundle.root)
    return bundle


def compile_python(bundle: Bundle, native: Bundle) -> None:
    """Bytecode does not depend on the machine, so the `native` bundle's Python makes it.

    Only cmtrace keeps its source: the host's Python runs a part of it, for BCC.
    """
    command = [f"{native.root}/bin/python3", "-m", "compileall", "-qj0", f"-s{bundle.root}"]
    command += ["--invalidation-mode=unchecked-hash"]
    subprocess.run([*command, "-b", "-x", f"{bundle.site}/cmtrace/", bundle.root], check=True)
    subprocess.run([*command, bundle.site / "cmtrace"], check=True)
    for source in bundle.root.rglob("*.py"):
        if source.with_suffix(".pyc").exists():
            source.unlink()
    _set_modes(bundle.root)
