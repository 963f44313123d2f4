"""Debian's packages, of any suite and architecture, unpacked into a folder and never installed."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "cmtrace-guests"
#: What `uname -m` prints on each of Debian's architectures.
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
#: No stable release has the Python that cmtrace needs, so the bundle and the guests take it here.
PYTHON_SUITE, PYTHON_VERSION = "sid", "3.15"
PYTHON = f"python{PYTHON_VERSION}"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_WITH_SECURITY_UPDATES = ("bookworm", "trixie")


def _mirror(label: str) -> str | None:
    """The one that this machine's apt uses."""
    wanted = ["Origin: Debian", f"Label: {label}"]
    command = ["apt-get", "indextargets", "--format", "$(REPO_URI)", *wanted]
    return next(iter(subprocess.check_output(command, text=True).split()), None)


class Archive:
    """An apt with lists of its own, which believes that nothing is installed."""

    def __init__(self, suite: str, architecture: str) -> None:
        main, security = _mirror("Debian"), _mirror("Debian-Security")
        if not main:
            raise SystemExit("apt's sources have no mirror of Debian: run this on Debian")
        sources = [f"{main} {suite}"]
        if security and suite in _WITH_SECURITY_UPDATES:
            sources.append(f"{security} {suite}-security")

        folder = CACHE / "apt" / f"{suite}-{architecture}"
        (folder / "lists/partial").mkdir(parents=True, exist_ok=True)
        (folder / "status").touch()
        (folder / "sources.list").write_text(
            "".join(f"deb [signed-by={_KEYRING}] {source} main\n" for source in sources)
        )
        settings = {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Install-Recommends": "false",
            "APT::Sandbox::User": "root",
            "Dir::Cache": folder,
            "Dir::Cache::pkgcache": "pkgcache.bin",
            "Dir::Etc::SourceList": folder / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State": folder,
            "Dir::State::status": folder / "status",
        }
        self._options = [f"-o{name}={value}" for name, value in settings.items()]
        # apt fails if another process is updating the same lists.
        self._apt("flock", folder, "apt-get", *self._options, "-qq", "update", "--error-on=any")

    def version(self, package: str) -> str:
        return str(re.findall(r"^Version: (\S+)", self._ask("show", package), re.M)[0])

    def dependencies(self, package: str) -> list[str]:
        return re.findall(r"^ +Depends: (\S+)$", self._ask("depends", package), re.M)

    def closure(self, packages: Iterable[str]) -> list[str]:
        """These and all that they need, each as NAME=VERSION."""
        plan = self._apt("apt-get", *self._options, "--simulate", "install", *packages)
        return sorted(map("=".join, re.findall(r"^Inst (\S+) \((\S+)", plan, re.M)))

    def download(self, packages: Iterable[str], folder: Path) -> list[Path]:
        self._apt("apt-get", *self._options, "-qq", "download", *packages, cwd=folder)
        return sorted(folder.glob("*.deb"))

    def unpack(self, packages: Iterable[str], root: Path, left_out: Sequence[str] = ()) -> None:
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            extract = ["tar", "-xC", str(root), "--keep-directory-symlink"]
            extract += [f"--exclude={pattern}" for pattern in left_out]
            for package in self.download(packages, Path(scratch)):
                command = ["dpkg-deb", "--fsys-tarfile", str(package)]
                with subprocess.Popen(command, stdout=subprocess.PIPE) as files:
                    subprocess.run(extract, stdin=files.stdout, check=True)

    def _ask(self, *question: str) -> str:
        return self._apt("apt-cache", *self._options, *question)

    def _apt(self, *command: str | Path, cwd: Path | None = None) -> str:
        return subprocess.check_output(
            command, text=True, env=os.environ | {"LC_ALL": "C"}, cwd=cwd
        )


archive = cache(Archive)


def newest(archives: Sequence[Archive], package: str) -> Archive:
    best, *others = archives
    for other in others:
        order = ["dpkg", "--compare-versions", other.version(package), "gt", best.version(package)]
        best = best if subprocess.run(order).returncode else other
    return best
