"""Builds the one file, the .deb and the image. scripts/package installs what this needs."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from package import bundle, deb, debian, executable, image

_ARCHITECTURES = {machine: name for name, machine in debian.MACHINES.items()}


@click.command()
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=bundle.REPOSITORY / "dist",
    help="The folder to write to.  [default: dist]",
)
@click.argument("machines", nargs=-1, type=click.Choice(list(_ARCHITECTURES)))
def main(output: Path, machines: tuple[str, ...]) -> None:
    """Build the packages for these machines, or for both."""
    os.umask(0o022)
    output.mkdir(parents=True, exist_ok=True)
    wanted, here = dict.fromkeys(machines or _ARCHITECTURES), os.uname().machine
    debian.CACHE.mkdir(parents=True, exist_ok=True)
    # Not in /tmp, where the bundle's Python may not be allowed to run.
    with tempfile.TemporaryDirectory(dir=debian.CACHE) as work, ThreadPoolExecutor() as pool:
        bundles = {
            machine: bundle.gather(_ARCHITECTURES[machine], Path(work, machine))
            for machine in {here, *wanted}
        }
        for machine in wanted:
            bundle.compile_python(bundles[machine], native=bundles[here])
            formats = (executable, deb, image)
            for job in [pool.submit(each.build, bundles[machine], output) for each in formats]:
                path = job.result()
                click.echo(f"{path.stat().st_size / 2**20:5.1f} MiB  {path}")


main(prog_name="scripts/package")
