"""Debian's packages, of any suite and architecture, unpacked into a folder and never installed."""

import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "cmtrace-guests"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_WITH_SECURITY_UPDATES = ("bookworm", "trixie")
#: No guest needs these, and they are most of the bytes.
_LEFT_OUT = ["./usr/share/doc", "./usr/share/man", "./usr/share/locale", "*/kernel/sound"]
_LEFT_OUT += [
    f"*/kernel/drivers/{name}"
    for name in ("gpu", "media", "net/ethernet", "net/wireless", "scsi", "staging", "usb")
]


def _mirror(label):
    """The one that this machine's apt uses."""
    wanted = ["Origin: Debian", f"Label: {label}"]
    command = ["apt-get", "indextargets", "--format", "$(REPO_URI)", *wanted]
    return next(iter(subprocess.check_output(command, text=True).split()), None)


class Archive:
    """An apt with lists of its own, which believes that nothing is installed."""

    def __init__(self, suite, architecture):
        main, security = _mirror("Debian"), _mirror("Debian-Security")
        assert main, "the guests need Debian's mirror in apt's sources: run apt-get update"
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
        self._apt("apt-get", "-qq", "update", "--error-on=any")

    def version(self, package):
        return re.search(r"^Version: (\S+)", self._apt("apt-cache", "show", package), re.M)[1]

    def dependencies(self, package):
        return re.findall(r"^ +Depends: (\S+)$", self._apt("apt-cache", "depends", package), re.M)

    def closure(self, packages):
        """These and all that they need, each as NAME=VERSION."""
        plan = self._apt("apt-get", "--simulate", "install", *packages)
        return sorted(map("=".join, re.findall(r"^Inst (\S+) \((\S+)", plan, re.M)))

    def unpack(self, packages, root):
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            self._apt("apt-get", "-qq", "download", *packages, cwd=scratch)
            extract = ["tar", "-xC", root, "--keep-directory-symlink"]
            extract += [f"--exclude={pattern}" for pattern in _LEFT_OUT]
            for package in sorted(Path(scratch).glob("*.deb")):
                command = ["dpkg-deb", "--fsys-tarfile", package]
                with subprocess.Popen(command, stdout=subprocess.PIPE) as files:
                    subprocess.run(extract, stdin=files.stdout, check=True)

    def _apt(self, program, *arguments, **options):
        command = [program, *self._options, *arguments]
        return subprocess.check_output(
            command, text=True, env=os.environ | {"LC_ALL": "C"}, **options
        )


archive = cache(Archive)


def newest(archives, package):
    best, *others = archives
    for other in others:
        order = ["dpkg", "--compare-versions", other.version(package), "gt", best.version(package)]
        best = best if subprocess.run(order).returncode else other
    return best
