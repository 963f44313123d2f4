"""One text with the licences of all that a bundle holds."""

from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

_PREFACE = """cmtrace, and the software that is bundled with it

These files come from the Debian packages below, whose source is at https://snapshot.debian.org.
All are unchanged but ld.so (libexec/cmtrace), in which the name of /etc/ld.so.preload is blanked.

"""
#: The launchers are linked with these, from the compiler.
_OF_THE_COMPILER = {"musl": "ziglang/lib/libc/musl/COPYRIGHT", "Zig's runtime": "ziglang/LICENSE"}
_LICENCE_NAMES = ("LICEN", "COPYING", "NOTICE")


def _of_debian(packages: Sequence[str], root: Path) -> Iterator[tuple[str, Path]]:
    """Packages of one source share a file."""
    names = [package.partition("=")[0] for package in packages]
    files = {(root / "usr/share/doc" / name / "copyright").resolve() for name in names}
    yield from ((file.parent.name, file) for file in sorted(files))
    for file in sorted((root / "usr/share/common-licenses").iterdir()):
        if not file.is_symlink():
            yield f"/usr/share/common-licenses/{file.name}", file


def _of_wheels(site: Path) -> Iterator[tuple[str, Path]]:
    for folder in sorted(site.glob("*.dist-info")):
        files = [each for each in folder.rglob("*") if each.name.startswith(_LICENCE_NAMES)]
        if not files:
            raise SystemExit(f"{folder.name} has no licence file, so it cannot be bundled")
        yield from ((folder.stem, file) for file in sorted(files))


def gather(own: Path, packages: Sequence[str], debian_root: Path, site: Path) -> str:
    compiler = metadata.distribution("ziglang")
    files = [("cmtrace", own), *_of_wheels(site), *_of_debian(packages, debian_root)]
    files += [(name, Path(str(compiler.locate_file(at)))) for name, at in _OF_THE_COMPILER.items()]
    texts = [f"\n{'=' * 79}\n{name}\n{'=' * 79}\n{file.read_text()}" for name, file in files]
    return "".join([_PREFACE, *(f"  {package}\n" for package in packages), *texts])
