"""Debian's stock kernels, unpacked into a cache and never installed."""

import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "cmtrace-kernels"
META_PACKAGES = ("linux-image-amd64", "linux-image-6.12-amd64")


class Kernel(NamedTuple):
    release: str
    #: The oldest kernel also gets its headers, and runs the BCC engine.
    with_headers: bool

    @property
    def series(self):
        return re.match(r"\d+\.\d+", self.release)[0]

    @property
    def root(self):
        return CACHE / self.release

    @property
    def image(self):
        return self.root / "boot" / f"vmlinuz-{self.release}"


def dependencies(package, prefix):
    listing = subprocess.run(["apt-cache", "depends", package], capture_output=True, text=True)
    return re.findall(rf"^ *Depends: ({prefix}\S+)$", listing.stdout, re.MULTILINE)


@cache
def offered():
    """The kernels behind the meta-packages that this Debian has."""
    images = [image for meta in META_PACKAGES for image in dependencies(meta, "linux-image-")]
    releases = dict.fromkeys(image.removeprefix("linux-image-") for image in images)
    return [Kernel(release, index == 0) for index, release in enumerate(releases)]


def unpack(kernel):
    if kernel.image.exists():
        return
    packages = [f"linux-image-{kernel.release}"]
    if kernel.with_headers:
        headers = f"linux-headers-{kernel.release}"
        packages += [headers, *dependencies(headers, "linux-headers-")]

    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        subprocess.run(["apt-get", "-qq", "download", *packages], cwd=scratch, check=True)
        root = Path(scratch, "root")
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, root], check=True)
        if not (root / "lib").exists():
            (root / "lib").symlink_to("usr/lib")
        for link in (root / "lib/modules" / kernel.release).iterdir():
            if link.is_symlink() and (target := link.readlink()).is_absolute():
                link.unlink()
                link.symlink_to(kernel.root / target.relative_to("/"))
        subprocess.run(["depmod", "-b", root, kernel.release], check=True)
        root.rename(kernel.root)
