"""The first line of a recording."""

import os
from typing import Any, Literal

import msgspec

from cmtrace.model.filters import Filters
from cmtrace.model.text import decode_name
from cmtrace.version import VERSION

FORMAT_VERSION = 1


class Header(msgspec.Struct, kw_only=True):
    format: Literal["cmtrace"]
    version: int
    #: The release that wrote the file.
    cmtrace: str | None = None
    host: str | None = None
    kernel: str | None = None
    engine: str | None = None
    hooks: dict[str, str] = {}
    filters: dict[str, Any] = {}
    started: str | None = None
    #: The same in each file of one run, as these share their connection numbers.
    run: str | None = None
    #: Filled in when the file is closed. A pipe cannot be rewritten, so there it is absent.
    events: int | msgspec.UnsetType | None = msgspec.UNSET


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, range):
        return value[0] if len(value) == 1 else f"{value[0]}-{value[-1]}"
    if isinstance(value, bytes):
        return decode_name(value)
    return value if isinstance(value, int) else decode_name(os.fsencode(str(value)))


def describe(engine: str, hooks: dict[str, str], filters: Filters, started: str) -> Header:
    defaults = Filters(events=())
    chosen = {
        name: _plain(value)
        for name, value in msgspec.structs.asdict(filters).items()
        if value != getattr(defaults, name)
    }
    return Header(
        format="cmtrace",
        version=FORMAT_VERSION,
        cmtrace=VERSION,
        host=decode_name(os.fsencode(os.uname().nodename)),
        kernel=os.uname().release,
        engine=engine.lower(),
        hooks=hooks,
        filters=chosen,
        started=started,
        run=os.urandom(8).hex(),
    )
