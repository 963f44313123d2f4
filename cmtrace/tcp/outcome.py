"""What a record says has happened: struct outcome of bpf/tcp/records.h, with names for numbers."""

import ctypes
import errno
from collections.abc import Mapping
from typing import NamedTuple

from cmtrace.loader.btf import Btf

#: Evidence that no program gives, and that only Python finds.
_FOUND_LATER = {"no_real_server": False}


class Outcome(NamedTuple):
    kind: str
    #: Every name of the C's DEFINE_EVIDENCE, in lower case, so that a misspelt one is an error.
    evidence: Mapping[str, bool]
    error: str | None = None
    #: Why a packet was dropped, as the kernel would name it. Empty if none was dropped.
    drop: str = ""
    role: str | None = None
    segment: str | None = None
    old_state: str | None = None
    new_state: str | None = None
    #: Where the packet was dropped, as far as the kernel could tell.
    hook: str | None = None

    @property
    def is_of_connection(self) -> bool:
        """Whether it is about a connection that opened, and not about a handshake or a call."""
        return self.kind in ("close", "stall", "socket")

    @property
    def given_reason(self) -> str | None:
        """The drop's reason, if it is the kernel's own word."""
        return None if self.has("reason_inferred") else self.drop or None

    @property
    def harmless(self) -> str | None:
        if self.has("probe"):
            return "probe"
        return "deliberate_reset" if self.has("nothing_lost") else None

    def has(self, evidence: str) -> bool:
        return self.evidence[evidence]

    def given(self, **evidence: bool) -> Outcome:
        """With what Python has found out since."""
        return self._replace(evidence={**self.evidence, **evidence})


class OutcomeNames:
    def __init__(self, types: Btf, drop_reasons: Mapping[int, str]) -> None:
        self._struct, self._drop_reasons = types.struct("outcome"), drop_reasons
        self._evidence, self._hooks = types.constants("evidence"), types.names("hook")
        self._kinds, self._roles = types.names("kind"), types.names("role")
        self._segments, self._states = types.names("segment"), types.names("tcp_state")

    def drop_reason(self, number: int) -> str:
        return self._drop_reasons.get(number, f"reason {number}") if number else ""

    def read(self, raw: bytes) -> Outcome:
        """`raw` may end before the port."""
        given = self._struct.from_buffer_copy(raw.ljust(ctypes.sizeof(self._struct), b"\0"))
        segment = self._segments[given.segment].replace("_", "-")
        return Outcome(
            kind=self._kinds[given.kind].lower(),
            evidence=_FOUND_LATER
            | {
                name.lower(): bool(given.evidence >> bit & 1)
                for name, bit in self._evidence.items()
            },
            error=errno.errorcode.get(given.error, str(given.error)) if given.error else None,
            drop=self.drop_reason(given.drop_reason),
            role=self._roles[given.role].lower() if given.role else None,
            segment=segment if given.segment else None,
            old_state=self._states.get(given.old_state),
            new_state=self._states.get(given.new_state),
            hook=self._hooks[given.hook].lower() if given.hook else None,
        )
