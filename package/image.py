"""The OCI image: the bundle, and the programs that list firewall rules."""

import subprocess
from pathlib import Path

from cmtrace.version import VERSION
from package import debian
from package.bundle import Bundle

NAME = f"localhost/cmtrace:{VERSION}"
_SUITE = "trixie"
_FIREWALL_TOOLS = ("iptables", "ipset", "nftables")
_LEFT_OUT = ("./usr/share/man", "./usr/share/locale", "*/gconv", "*/changelog*")


def _add_firewall_tools(bundle: Bundle, root: Path) -> None:
    for name in ("bin", "lib", "lib64", "sbin"):
        (root / "usr" / name).mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(f"usr/{name}")
    archive = debian.archive(_SUITE, bundle.architecture)
    archive.unpack(archive.closure(_FIREWALL_TOOLS), root, _LEFT_OUT)


def build(bundle: Bundle, folder: Path) -> Path:
    root, layout = bundle.work / "image", bundle.work / "layout"
    bundle.install(root)
    _add_firewall_tools(bundle, root)
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)

    # podman and containerd each take the image's name from its tag in the layout.
    image = f"--image={layout}:{NAME}"
    settings = [f"--architecture={bundle.architecture}", "--os=linux"]
    settings += ["--config.entrypoint=/usr/bin/cmtrace", "--config.env=PATH=/usr/bin:/usr/sbin"]
    settings += ["--config.env=LANG=C.UTF-8"]
    for step in (
        ["init", f"--layout={layout}"],
        ["new", image],
        ["insert", image, str(root), "/"],
        ["config", image, *settings],
        ["gc", f"--layout={layout}"],
    ):
        subprocess.run(["umoci", *step], check=True)

    output = folder / f"cmtrace-{bundle.machine}.oci.tar"
    contents = sorted(each.name for each in layout.iterdir())
    subprocess.run(["tar", "-cf", output, "-C", layout, *contents], check=True)
    return output
