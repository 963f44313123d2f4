"""The constants and sets in nft's JSON."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import itemgetter, or_
from typing import Any, NamedTuple

from cmtrace.firewall.rules import politely
from cmtrace.firewall.view import Case, Value, address_number

#: Turns a constant of the JSON into a value of a View. One that is not understood is a ValueError.
Parser = Callable[[Any], int | str]
NOT_UNDERSTOOD = (ValueError, KeyError, TypeError, AttributeError, IndexError, OSError)
_HARMLESS_IN_ELEMENT = {"val", "comment", "counter", "timeout", "expires"}


def number(constant: Any) -> int:
    """Also an address, or flags that are listed or joined by `|`."""
    if isinstance(constant, str):
        return int(constant) if constant.isdigit() else address_number(constant)
    if isinstance(constant, int):
        return constant
    return reduce(or_, map(number, constant if isinstance(constant, list) else constant["|"]))


def name(constant: Any) -> str:
    if not isinstance(constant, str):
        raise TypeError(constant)
    return constant


class Prefix(NamedTuple):
    """The names that start with this."""

    start: str


class Interval(NamedTuple):
    low: int
    high: int


Pattern = int | str | Prefix | Interval


def pattern(constant: Any, parse: Parser) -> Pattern:
    if isinstance(constant, dict) and "prefix" in constant:
        address, length = constant["prefix"]["addr"], constant["prefix"]["len"]
        host_bits = (1 << (128 if ":" in str(address) else 32) - length) - 1
        return Interval(number(address) & ~host_bits, number(address) | host_bits)
    if isinstance(constant, dict) and "range" in constant:
        return Interval(*(int(parse(each)) for each in constant["range"]))
    value = parse(constant)
    if isinstance(value, str) and value.endswith("*"):
        return f"{value[:-2]}*" if value.endswith("\\*") else Prefix(value[:-1])
    return value


def fits(value: Value, wanted: Pattern) -> bool:
    if isinstance(wanted, Interval):
        return isinstance(value, int) and wanted.low <= value <= wanted.high
    if isinstance(wanted, Prefix):
        return isinstance(value, str) and value.startswith(wanted.start)
    return value == wanted


class Element(NamedTuple):
    #: What a map gives for it, as JSON.
    data: Any = None
    expires_s: int | None = None
    #: It has a limit or a quota of its own, or was not understood.
    doubtful: bool = False


_PLAIN = Element()


class Lookup(NamedTuple):
    #: The data of each element that may have been found.
    found: list[Any]
    may_miss: bool

    @property
    def truth(self) -> bool | None:
        return (None if self.may_miss else True) if self.found else False


class Set:
    """A set or a map. `changed_by` has what rules do to it: add, update or delete."""

    def __init__(
        self, elements: Sequence[Any], parsers: Sequence[Parser], changed_by: Sequence[str] = ()
    ) -> None:
        self._changed_by = changed_by
        self._exact: dict[tuple[Value, ...], Element] = {}
        self._wide: list[tuple[tuple[Pattern, ...], Element]] = []
        #: Those of a set whose key has one part, in which they cannot overlap.
        self._intervals: list[tuple[int, int, Element]] = []
        self._catch_all: Element | None = None
        for each in politely(elements):
            key, data = each if isinstance(each, list) else (each, None)
            element = _PLAIN if data is None else Element(data)
            if isinstance(key, dict) and "elem" in key:
                key, options = key["elem"]["val"], key["elem"]
                stateful = not options.keys() <= _HARMLESS_IN_ELEMENT
                element = Element(data, options.get("expires"), stateful)
            self._add(key, element, parsers)
        self._intervals.sort(key=itemgetter(0))

    def _add(self, key: Any, element: Element, parsers: Sequence[Parser]) -> None:
        if key == "*":
            self._catch_all = element
            return
        try:
            parts = zip(key["concat"] if len(parsers) > 1 else [key], parsers, strict=True)
            patterns: tuple[Any, ...] = tuple(pattern(part, parse) for part, parse in parts)
        except NOT_UNDERSTOOD:
            self._wide.append(((), element._replace(doubtful=True)))
            return
        if len(patterns) == 1 and isinstance(patterns[0], Interval):
            self._intervals.append((*patterns[0], element))
        elif any(isinstance(each, tuple) for each in patterns):
            self._wide.append((patterns, element))
        else:
            self._exact[patterns] = element

    def look_up(self, key: tuple[Value, ...], case: Case) -> Lookup:
        def may_fit(patterns: tuple[Any, ...]) -> bool:
            pairs = zip(key, patterns, strict=False)
            return all(value is None or fits(value, wanted) for value, wanted in pairs)

        known = None not in key
        if known:
            elements = [self._exact[key]] if key in self._exact else []
        else:
            elements = [each for patterns, each in self._exact.items() if may_fit(patterns)]
        if isinstance(value := key[0], int):
            after = bisect_right(self._intervals, value, key=itemgetter(0))
            nearest = self._intervals[max(after - 1, 0) : after]
            elements += [each for _, high, each in nearest if value <= high]
        else:
            elements += [each for _, _, each in self._intervals]
        elements += [each for patterns, each in self._wide if may_fit(patterns)]
        sure = known and any(_surely_there(each, case) for each in elements)
        if self._catch_all and not sure:
            elements.append(self._catch_all)
            sure = _surely_there(self._catch_all, case)
        found = [each.data for each in elements]
        if not self._changed_by:
            return Lookup(found, not sure)
        # Packets change it, this one perhaps among them, with no new generation to show for it.
        case.wants_reading |= not case.read_after_drop
        if "delete" in self._changed_by or not case.read_after_drop:
            found.append(None)
        return Lookup(found, True)


def _surely_there(element: Element, case: Case) -> bool:
    if element.expires_s is not None and not case.read_after_drop:
        case.used_age = True
        if case.age_s >= element.expires_s:
            case.wants_reading = True
            return False
    return not element.doubtful


class Scope:
    """What the rules of one table refer to by name."""

    def __init__(self, family: str, ifindexes: Mapping[str, int]) -> None:
        self.family, self._ifindexes = family, ifindexes
        self.counters: dict[str, int] = {}
        #: Each set's elements are decoded only if a packet gets to a rule that uses it.
        self.elements: dict[str, Callable[[], Sequence[Any]]] = {}
        self.changed_by: dict[str, list[str]] = {}
        self._sets: dict[tuple[str, tuple[Parser, ...]], Set] = {}

    def ifindex(self, constant: Any) -> int:
        """nft prints a device's index as the name that it has at the time, if it has one."""
        return self._ifindexes.get(constant) or int(constant)

    def set(self, reference: Any, parsers: tuple[Parser, ...]) -> Callable[[], Set]:
        if not isinstance(reference, str):
            members = reference["set"]
            anonymous = Set(members if isinstance(members, list) else [members], parsers)
            return lambda: anonymous
        key = reference[1:], parsers
        elements = self.elements[key[0]]

        def named() -> Set:
            if key not in self._sets:
                self._sets[key] = Set(elements(), parsers, self.changed_by.get(key[0], ()))
            return self._sets[key]

        return named
