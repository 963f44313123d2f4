"""How a command line is read, and how its errors end: with a message, never a traceback."""

from collections import defaultdict
from typing import Any

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from cmtrace.errors import BadValue, CmtraceError, naming_descriptor_shortage
from cmtrace.host.output import STDOUT, say, silence
from cmtrace.model import values
from cmtrace.run import inherited
from cmtrace.run.child import OWN_FAILURE, CannotRun

SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def _take_json_flag(ctx: click.Context) -> None:
    if ctx.params.pop("json", False):
        format = ctx.params["format"]
        if format != "json" and ctx.get_parameter_source("format") == ParameterSource.COMMANDLINE:
            raise BadValue(f"--format asks for {format!r}: give only one of the two", "json")
        ctx.params["format"] = "json"


class Command(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            _take_json_flag(ctx)
            with naming_descriptor_shortage():
                return super().invoke(ctx)
        except BadValue as error:
            hint = error.option and f"'--{error.option.replace('_', '-')}'"
            raise click.BadParameter(str(error), ctx, param_hint=hint) from None
        except BrokenPipeError:
            silence(STDOUT)
        except OSError as error:
            if not error.filename:
                raise
            ctx.fail(f"cannot use {str(error.filename)!r} ({error.strerror}): give another path")
        except CannotRun as error:
            say(str(error))
            ctx.exit(error.status)
        except CmtraceError as error:
            say(str(error))
            ctx.exit(OWN_FAILURE if ctx.params.get("command") else 1)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections[getattr(parameter, "section", "Options")].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


class Tracing(Command):
    """A command that takes `-- COMMAND...`. A stray word is never run."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.allow_extra_args = True
        stray = super().parse_args(ctx, args[:end])
        if stray and not ctx.resilient_parsing:
            ctx.fail(f"{stray[0]!r} is out of place: a view goes first, and a program after --")
        if end == len(args) - 1 and not ctx.resilient_parsing:
            ctx.fail("'--' has no command after it: give one, or leave it out")
        ctx.params["command"] = tuple(args[end + 1 :])
        return stray

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


class Group(click.Group):
    """With no view named, the command line is that of `trace`."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        inherited.make_usable()
        return super().main(*args, **kwargs)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        bare = args[0].startswith("-") if args else not ctx.resilient_parsing
        if bare and args[:1] not in (["-h"], ["--help"], ["--version"]):
            args = ["trace", *args]
        elif args and not args[0].startswith("-") and not ctx.resilient_parsing:
            try:
                values.choice(args[0], self.commands, "a command")
            except BadValue as error:
                ctx.fail(str(error))
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        options = self.commands["trace"].shell_complete(ctx, incomplete)
        own = super().shell_complete(ctx, incomplete)
        return list({item.value: item for item in own + options}.values())
