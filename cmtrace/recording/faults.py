"""Tells the user what is wrong with one recording: each fault once, and never without end."""

from collections import Counter
from collections.abc import Callable

from cmtrace.model.text import plural, printable
from cmtrace.recording.members import Gap

_NAMED_PLACES, _NAMED_KINDS = 10, 5
_SALVAGE = "`zcat FILE | cmtrace -r -` may salvage some, unchecked"


class Faults:
    def __init__(self, name: str, warn: Callable[[str], None]) -> None:
        self._name, self._warn = name, warn
        self.damaged_lines = self.gaps = 0
        self._ended_early = False
        self._unknown_kinds: Counter[str] = Counter()
        #: Warnings wait here until the file proves to be a recording.
        self._held: list[str] | None = []

    def release(self) -> None:
        held, self._held = self._held, None
        for words in held or ():
            self.say(words)

    def say(self, words: str) -> None:
        if self._held is None:
            self._warn(f"{self._name}: {words}")
        else:
            self._held.append(words)

    def damaged_line(self, number: int, reason: str, loses_header: bool) -> None:
        self.damaged_lines += 1
        words = f"line {number} is damaged, and is skipped ({printable(reason[:100])})"
        self._name_place(words, loses_header)

    def gap(self, gap: Gap, last_time: str | None, loses_header: bool) -> None:
        self.gaps += 1
        where = f"after the event at {last_time}" if last_time else "before any event"
        lost = f"{plural(gap.end - gap.start, 'byte')} from offset {gap.start:,}, {where}"
        self._ended_early |= gap.cut
        fault = "it is cut short" if gap.cut else "its gzip data is damaged"
        self._name_place(f"{fault}, which loses any events in {lost}; {_SALVAGE}", loses_header)

    def unknown_kind(self, kind: str) -> None:
        has_room = kind in self._unknown_kinds or len(self._unknown_kinds) < _NAMED_KINDS
        self._unknown_kinds[kind if has_room else "..."] += 1

    def ends_early(self, how: str) -> None:
        if not self._ended_early:
            self._ended_early = True
            self.say(f"{how}; its whole events are read")

    def missing(self, found: int, promised: int, damaged: bool) -> None:
        has = f"{found:,} of its {plural(promised, 'event')}"
        if not damaged:
            self.ends_early(f"it is cut short or was edited, as it has {has}")
        elif not self._ended_early and self.damaged_lines + self.gaps <= _NAMED_PLACES:
            self.say(f"the damage leaves {has}")

    def sum_up(self) -> None:
        self.release()
        if self.damaged_lines + self.gaps > _NAMED_PLACES:
            counts = {"damaged line": self.damaged_lines, "damaged gzip part": self.gaps}
            skipped = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
            self.say(f"{skipped} were skipped in all")
        if unknown := self._unknown_kinds:
            self.say(
                f"it has {plural(unknown.total(), 'event')} of a kind that this release leaves "
                f"out ({', '.join(unknown)}): a newer cmtrace shows them"
            )

    def _name_place(self, words: str, loses_header: bool) -> None:
        if loses_header:
            words += ". A header may have been there, so events have no host until the next"
        if self.damaged_lines + self.gaps <= _NAMED_PLACES:
            self.say(words)
