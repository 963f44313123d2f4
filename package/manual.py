"""Man pages and shell completion, made from the commands themselves."""

import gzip
import re
from collections.abc import Iterator

import click
from click.shell_completion import get_completion_class
from click_man.core import generate_man_page  # type: ignore[import-untyped]

from cmtrace.cli import main
from cmtrace.cli.parsing import SETTINGS
from cmtrace.version import VERSION

_COMPLETIONS = {
    "bash": "usr/share/bash-completion/completions/cmtrace",
    "fish": "usr/share/fish/vendor_completions.d/cmtrace.fish",
    "zsh": "usr/share/zsh/vendor-completions/_cmtrace",
}
#: A paragraph that click leaves as it is written, such as the examples.
_VERBATIM = re.compile(r"\x08\n(.*?)\n(?=\.PP|\.SH)", re.DOTALL)


def _man_page(context: click.Context) -> tuple[str, bytes]:
    page = generate_man_page(context, VERSION)
    # A bare - may be set as a hyphen, which a shell would not take.
    page = _VERBATIM.sub(
        lambda found: "\n".join([".nf", found[1].replace("-", r"\-"), ".fi\n"]), page
    )
    name = context.command_path.replace(" ", "-")
    return f"usr/share/man/man1/{name}.1.gz", gzip.compress(page.encode(), mtime=0)


def files() -> Iterator[tuple[str, bytes]]:
    """Each with its path."""
    for command in (main, *main.commands.values()):
        command.short_help = command.get_short_help_str(limit=100)  # click-man would cut it at 45
    top = click.Context(main, info_name="cmtrace", help_option_names=["-h", "--help"])
    yield _man_page(top)
    for name, command in main.commands.items():
        yield _man_page(click.Context(command, top, name))

    for shell, path in _COMPLETIONS.items():
        completion = get_completion_class(shell)
        assert completion
        yield (
            path,
            completion(main, dict(SETTINGS), "cmtrace", "_CMTRACE_COMPLETE").source().encode(),
        )
