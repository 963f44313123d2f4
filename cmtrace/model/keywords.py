"""Checks the Python API's arguments, which can be of any type, where a command line's are text."""

import os
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import cast

from cmtrace.errors import BadValue
from cmtrace.model import values
from cmtrace.model.filters import FILTERS, FilterOptions, Filters, parse_filters

#: The text of one of these is not what its giver meant: b"nginx" would be "b'nginx'".
_NOT_A_VALUE = (bytes, bytearray, bool, list, tuple, set, dict, type(None))


def flag[T](name: str, given: T) -> T:
    if given not in (True, False, None):
        raise BadValue(f"{given!r} is not a value for {name}: give True or False", name)
    return given


def choice(name: str, given: object, choices: Collection[str], noun: str) -> str:
    return values.parse_option(name, partial(values.choice, choices=choices, noun=noun), given)


def count(given: object) -> int | None:
    if given is None:
        return None
    if isinstance(given, Real) and not isinstance(given, bool):
        number = cast(float, given)
        if number >= 1 and number % 1 == 0:
            return int(number)
    return values.parse_option("count", values.positive, given)


def paths(given: Sequence[object]) -> list[Path]:
    if not given:
        raise BadValue("there is nothing to read: give a recording, or a folder of them")
    return [*map(_path, given)]


def filters(given: FilterOptions, default_kinds: Iterable[str]) -> Filters:
    checked: dict[str, object] = dict(given)
    for row in FILTERS:
        if (value := checked.get(row.name)) is None:
            continue
        if not row.parse:
            flag(row.name, value)
        elif not row.stored_as:
            checked[row.name] = _listed(row.name, value)
    return parse_filters(cast(FilterOptions, checked), default_kinds)


def _path(given: object) -> Path:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not (isinstance(text, str) and text and "\0" not in text):
        raise BadValue(f"{given!r} is not a path: give each recording as a string or a Path")
    return Path(text)


def _listed(name: str, given: object) -> list[object]:
    single = isinstance(given, str | bytes | bytearray | values.Network)
    items = list(given) if isinstance(given, Iterable) and not single else [given]
    if not items:
        raise BadValue(f"{name} is an empty list: give a value, or None for no such filter", name)
    for item in items:
        if isinstance(item, _NOT_A_VALUE):
            raise BadValue(
                f"{item!r} is not a value for {name}: give text, a number or a list of them", name
            )
    return items
