"""A report as text, JSON or CSV."""

import msgspec

from cmtrace.diagnosis.diagnosis import Report
from cmtrace.diagnosis.problem import Problem
from cmtrace.diagnosis.wording import roughly
from cmtrace.host.output import Output, say
from cmtrace.host.widths import cut, width_of, wrap
from cmtrace.model.encoding import csv_lines, json_lines
from cmtrace.model.text import plural, printable

_LEAST_WIDTH, _PIPES_WIDTH, _MOST_WIDTH = 50, 100, 140
_HARMLESS = {
    "deliberate_reset": "resets that lost nothing",
    "fallback": "fallbacks to another address",
    "probe": "probes",
}
_NAMED_AT_MOST = 3
_NEVER_SEEN = "name lookups, UDP, errors within TLS, other hosts"


def _heading(report: Report) -> str:
    warnings = sum(problem.warning for problem in report.problems)
    counts = {"problem": len(report.problems) - warnings, "warning": warnings}
    found = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
    sockets = [plural(report.open_sockets, "open socket")] * bool(report.open_sockets)
    # A recording may hold one moment, or no event at all.
    extent = [roughly(report.lasted_ns)] * bool(report.lasted_ns) + sockets
    return f"{found or 'No problem'}, in {' and '.join(extent) or 'what was recorded'}"


def _harmless(report: Report) -> str:
    def sort_of(sort: str) -> str:
        makers = sorted(report.harmless_by.get(sort, ()))
        named = ", ".join(makers[:_NAMED_AT_MOST]) + " and others" * bool(makers[_NAMED_AT_MOST:])
        return _HARMLESS.get(sort, sort) + f", by {named}" * bool(named)

    sorts = "; ".join(sort_of(sort) for sort, _ in report.harmless.most_common())
    return f"Not counted: {report.harmless.total():,} harmless ({sorts})."


def _closing(report: Report, if_idle: str | None) -> list[str]:
    lines = [if_idle] if if_idle and not report.had_connections else []
    if report.harmless:
        lines.append(_harmless(report))
    return [*lines, f"Not seen: {'; '.join([*report.unseen, _NEVER_SEEN])}."]


def _as_sentence(text: str) -> str:
    """A name or a setting at the start keeps its case."""
    first, space, rest = text.partition(" ")
    return f"{first.capitalize() if first.isalpha() and first.islower() else first}{space}{rest}."


class _Text:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._width = min(max(output.width() or _PIPES_WIDTH, _LEAST_WIDTH), _MOST_WIDTH)

    def wrapped(self, text: str, indent: str = "", room: int = 0) -> list[str]:
        """`room` is left free at the right."""
        return [indent + line for line in wrap(printable(text), self._width - len(indent) - room)]

    def entry(self, number: int, problem: Problem, indent: str) -> list[str]:
        label = cut(printable(problem.cause or problem.errno or ""), _LEAST_WIDTH // 2)
        first, *rest = self.wrapped(problem.summary, indent, width_of(label) + 2)
        gap = " " * max(self._width - width_of(first + label), 2) * bool(label)
        paint, colour = self._output.paint, "yellow" if problem.warning else "red"
        first = paint(f"{number:<{len(indent)}}{first[len(indent) :]}", "bold")
        lines = [first + gap + paint(label, colour), *(paint(line, "bold") for line in rest)]
        facts = _as_sentence(problem.detail) if problem.detail else ""
        advice = f"It may follow from {problem.follows}." if problem.follows else problem.advice
        for paragraph in filter(None, (facts, advice)):
            lines += self.wrapped(paragraph, indent)
        return lines


def write(
    report: Report, output: Output, form: str, limit: int | None, if_idle: str | None
) -> None:
    """`if_idle` is said if no connection was tried or taken."""
    problems, closing = report.problems[:limit], _closing(report, if_idle)
    if more := len(report.problems) - len(problems):
        closing.insert(0, f"Not listed: {more:,} more. Raise --limit.")
    if form == "text":
        text, indent = _Text(output), " " * (len(str(len(problems))) + 2)
        entries = [text.entry(n, problem, indent) for n, problem in enumerate(problems, 1)]
        last = [output.paint(line, "dim") for each in closing for line in text.wrapped(each)]
        output.print("\n\n".join(map("\n".join, [[_heading(report)], *entries, last])))
        return
    if form == "json":
        output.write(json_lines(problems))
    else:
        output.write(
            csv_lines([Problem.__struct_fields__, *map(msgspec.structs.astuple, problems)])
        )
    for line in (_heading(report), *closing):
        say(printable(line))
