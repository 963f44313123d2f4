"""`cmtrace explain`."""

lazy from difflib import get_close_matches

import click

from cmtrace.causes import CAUSES
from cmtrace.cli import options
from cmtrace.cli.parsing import Command
from cmtrace.errors import BadValue
from cmtrace.host.output import Output
from cmtrace.model.text import shortened, wrapped
lazy from cmtrace.drops import DROPS, PREFIX
lazy from cmtrace.guide.explain import HARMLESS, lookup_message


@click.command(cls=Command, context_settings={"ignore_unknown_options": True})
@click.argument("what", nargs=-1, shell_complete=options.completing(CAUSES))
def explain(what: tuple[str, ...]) -> None:
    """Explain an error message, or a word of cmtrace's.

    It says what a message, cause, errno, state, drop or reject reason, or RDMA completion status
    means, and what to check. Alone, it lists the causes.

    \b
    Examples:
      cmtrace explain no_listener
      cmtrace explain "connection reset by peer"
      cmtrace explain ECONNREFUSED
      cmtrace explain IP_INHDR
      cmtrace explain rej 28
      cmtrace explain wc 12
      cmtrace explain "Failed to modify QP to RTR"
    """
    output, asked = Output(), " ".join(what)
    if not what:
        for cause in CAUSES.values():
            output.print(wrapped(cause.meaning, f"{cause.name:20}"))
        return
    if not (entries := lookup_message(asked)):
        close = get_close_matches(asked.lower(), [*CAUSES, *HARMLESS], n=1)
        close = close or get_close_matches(asked.upper().removeprefix(PREFIX), DROPS, n=1)
        hint = f"did you mean {close[0]}?" if close else "`cmtrace explain` lists the causes"
        known = (
            "a cause, errno, state, drop or reject reason, completion status, or a message that "
            "cmtrace knows"
        )
        raise BadValue(f"{shortened(asked)!r} is not {known}: {hint}")
    for index, entry in enumerate(entries):
        output.print("\n" * bool(index) + output.paint(entry.title, "bold"))
        output.print(wrapped(entry.meaning, "  Means: "))
        if entry.check:
            output.print(wrapped(entry.check, "  Check: "))
