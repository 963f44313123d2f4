"""The .deb: the bundle in /usr/lib/cmtrace, with the unit, man pages and completion."""

import hashlib
import shutil
import subprocess
from pathlib import Path

from cmtrace.version import VERSION
from package import manual
from package.bundle import REPOSITORY, Bundle

_CONTROL = """Package: cmtrace
Version: {version}
Architecture: {architecture}
Maintainer: The cmtrace project
Installed-Size: {kibibytes}
Suggests: nftables, iptables, python3-bpfcc
Section: net
Priority: optional
Description: say why TCP and RDMA connections fail
 cmtrace shows each connection as it opens, fails or ends, with the process that
 owns it, where its set-up time went and, on failure, why. It is built on BPF,
 and brings its own Python and libraries.
"""
_SETTINGS = "etc/default/cmtrace"
_FROM_DEPLOY = {
    "cmtrace.service": "lib/systemd/system/cmtrace.service",
    "cmtrace.default": _SETTINGS,
    "alerts.yml": "usr/share/cmtrace/alerts.yml",
    "dashboard.json": "usr/share/cmtrace/dashboard.json",
}


def _describe(root: Path, architecture: str) -> None:
    files = sorted(each for each in root.rglob("*") if each.is_file() and not each.is_symlink())
    kibibytes = sum(each.stat().st_size for each in files) >> 10
    control = root / "DEBIAN"
    shutil.copytree(Path(__file__).with_name("maintainer"), control, copy_function=shutil.copyfile)
    for each in (control, *control.iterdir()):
        each.chmod(0o755)
    (control / "control").write_text(
        _CONTROL.format(version=VERSION, architecture=architecture, kibibytes=kibibytes)
    )
    (control / "conffiles").write_text(f"/{_SETTINGS}\n")
    sums = (f"{hashlib.md5(f.read_bytes()).hexdigest()}  {f.relative_to(root)}\n" for f in files)
    (control / "md5sums").write_text("".join(sums))


def build(bundle: Bundle, folder: Path) -> Path:
    root = bundle.work / "deb"
    bundle.install(root)
    files = dict(manual.files())
    files |= {to: (REPOSITORY / "deploy" / name).read_bytes() for name, to in _FROM_DEPLOY.items()}
    files["usr/share/doc/cmtrace/copyright"] = (bundle.root / "LICENSES").read_bytes()
    for page in (REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")):
        files[f"usr/share/doc/cmtrace/{page.relative_to(REPOSITORY)}"] = page.read_bytes()
    for path, contents in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(contents)
    _describe(root, bundle.architecture)

    output = folder / f"cmtrace_{VERSION}_{bundle.architecture}.deb"
    # Debian 11's dpkg reads no zstd.
    command = ["dpkg-deb", "--root-owner-group", "-Zxz", "-z2", "--build"]
    subprocess.run([*command, root, output], check=True, stdout=subprocess.DEVNULL)
    return output
