"""cmtrace-ARCH: a launcher that unpacks the bundle that follows it. See launcher/one_file.c."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

from package import launchers
from package.bundle import Bundle


def build(bundle: Bundle, folder: Path) -> Path:
    members, contents = "", bytearray()
    for path in sorted(bundle.root.rglob("*")):
        data = b"" if path.is_dir() else path.read_bytes()
        name = json.dumps(str(path.relative_to(bundle.root)))
        members += f"{{{name}, {path.stat().st_mode}, {len(data)}}},"
        contents += data
    packed = subprocess.check_output(["zstd", "-12", "-T0", "--check"], input=contents)
    digest = hashlib.sha256(members.encode() + contents).hexdigest()[:16]

    include = bundle.work / "include"
    include.mkdir()
    for header in bundle.debian_root.glob("usr/include/zstd*.h"):
        shutil.copy(header, include)
    definitions = {"MEMBERS": members, "DIGEST": f'"{digest}"'}
    definitions |= {"PACKED_BYTES": str(len(packed)), "UNPACKED_BYTES": str(len(contents))}
    (include / "contents.h").write_text(
        "".join(f"#define {name} {value}\n" for name, value in definitions.items())
    )

    launcher, output = bundle.work / "one_file", folder / f"cmtrace-{bundle.machine}"
    sources = ["one_file.c", "fortify.c", bundle.debian_libraries / "libzstd.a"]
    launchers.compile_program(bundle.machine, launcher, f"-I{include}", *map(str, sources))
    output.unlink(missing_ok=True)  # it may be running
    output.write_bytes(launcher.read_bytes() + packed)
    output.chmod(0o755)
    return output
