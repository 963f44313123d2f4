"""What `cmtrace explain` knows of causes, errnos, drops, states, statuses and error messages."""

import errno
import os
import re
from typing import NamedTuple

from cmtrace import drops
from cmtrace.causes import CAUSES, Cause
from cmtrace.guide import messages, statuses
from cmtrace.rdma import vocabulary
from cmtrace.rdma.completions import STATUSES


class Entry(NamedTuple):
    title: str
    meaning: str
    check: str = ""


# fmt: off
TCP_STATES = {
    "LISTEN": ("waiting for connections",
               "`ss -ltn` shows the accept queue's depth as Recv-Q and its limit as Send-Q."),
    "SYN_SENT": ("this end has sent a SYN and waits for the answer",
                 "If it lasts a second or more, packets are lost: run `cmtrace --problems`."),
    "SYN_RECV": ("this end has answered a SYN and waits for the last ACK",
                 "Many of them mean a SYN flood, a broken path back, or a full accept queue."),
    "NEW_SYN_RECV": ("the kernel's light form of SYN_RECV, before a socket exists",
                     "`ss` shows it as SYN-RECV."),
    "ESTABLISHED": ("open in both directions",
                    "It does not prove that the peer is alive: only data or keepalives do."),
    "FIN_WAIT1": ("this end has closed, and its FIN is not yet acknowledged",
                  "If it lasts, the peer is gone or has stopped reading."),
    "FIN_WAIT2": ("this end has closed, and waits for the peer to close too",
                  "If it lasts, the peer's application has not closed its socket."),
    "CLOSE_WAIT": ("the peer has closed, and this application has not",
                   "Many of them mean that the application leaks sockets."),
    "LAST_ACK": ("both ends have closed, the peer first; this end waits for the last ACK",
                 "If it lasts, the peer is gone or a firewall forgot the connection."),
    "CLOSING": ("both ends closed at the same moment", "It is harmless and brief."),
    "TIME_WAIT": ("closed; the kernel keeps the tuple for a minute, to absorb stray packets",
                  "It matters only when ports run out. The socket itself goes to CLOSE."),
    "CLOSE": ("no connection: a socket's first and last state",
              "The close or connect event at the same moment says how it ended."),
}
HARMLESS = {
    "deliberate_reset": "a reset that was sent on purpose, and by which nothing was lost, as at "
                        "the end of a health check",
    "fallback": "a connect failed, and the same process reached that port at another address at "
                "once, as when it tries IPv6 and then IPv4",
    "probe": "a connection, a bind or a call that was made only to see whether it works, as when "
             "ib_send_cm_dreq gives EINVAL because the peer disconnected first",
}
# fmt: on
_HARMLESS_CHECK = "Nothing needs doing. --harmless shows such events, and --no-harmless hides them."
_UNSEEN_COMPLETIONS = Entry(
    "What cmtrace sees of completions",
    "hardware writes a user queue pair's completions straight to the process's memory, so no "
    "event has their status",
    "Trace both hosts from the job's start. A queue pair's connect has both QP numbers, both GIDs "
    "and the GID's index and type: find the peer by them, and compare the ends. A stall or close "
    "has port_down or address_removed if that happened on the traced host, and transport_error "
    "if a kernel consumer (NVMe, NFS) gave up. `cmtrace sockets` lists queue pairs in the error "
    "state.",
)
#: A pasted log may be long, and its start has the error.
_LONGEST_MESSAGE = 4000


def _of_cause(cause: Cause) -> Entry:
    protocols = " and ".join(cause.protocols).upper()
    return Entry(f"{cause.name} ({protocols})", cause.meaning, cause.check)


def lookup(word: str) -> list[Entry]:
    """Every meaning of a word. An errno comes with each cause that can lie behind it."""
    name = re.sub(r"[-\s]+", "_", word.strip().upper())
    cause = CAUSES.get(name.lower())
    entries = [_of_cause(cause)] if cause else []
    entries += [
        Entry(f"{each} (a harmless failure)", meaning, _HARMLESS_CHECK)
        for each, meaning in HARMLESS.items()
        if name.lower() in (each, "harmless")
    ]
    if (state := name.removeprefix("TCP_").replace("WAIT_", "WAIT")) in TCP_STATES:
        entries.append(Entry(f"{state} (a TCP state)", *TCP_STATES[state]))
    if drop := drops.DROPS.get(reason := name.removeprefix(drops.PREFIX)):
        entries.append(Entry(f"{reason} (why the kernel dropped a packet)", *drop))
    return [*entries, *_of_rdma_word(name), *_of_reject(name), *_of_errno(word)]


def lookup_message(pasted: str) -> list[Entry]:
    """What an error message, or a line of a log, says. Each entry comes once."""
    message = messages.normalised(pasted[:_LONGEST_MESSAGE])
    if entries := [*lookup(message), *_of_statuses(statuses.asked_for(message))]:
        return entries
    if unseen := messages.first_match(messages.UNSEEN, message):
        return _of_wording(unseen)
    entries = _of_rdma_message(message)
    entries = entries or _of_wording(messages.first_match(messages.WORDINGS, message))
    # A program's own words are more exact than the errno that it gives with them.
    if not entries:
        entries = [entry for name in messages.errnos_in(message) for entry in _of_errno(name)]
    # Only names with a joint, as "refused" or "close" may be plain English.
    for word in re.findall(r"\w+(?:[_-]\w+)+", message):
        entries += lookup(word)
    entries = entries or _of_wording(messages.first_match(messages.VAGUE, message))
    above = _of_wording(messages.first_match(messages.ABOVE_TCP, message))
    return list(dict.fromkeys([*above, *entries]))


def _of_wording(wording: messages.Wording | None) -> list[Entry]:
    if not wording:
        return []
    causes = [_of_cause(CAUSES[name]) for name in wording.causes.split()]
    return [Entry(wording.title, wording.meaning, wording.check), *causes]


def _of_rdma_message(message: str) -> list[Entry]:
    """An errno in it comes first, without the causes that it has elsewhere."""
    errnos = messages.errnos_in(message)
    entries = []
    if wording := messages.first_match(messages.RDMA, message):
        causes = wording.causes.split()
        causes.sort(key=lambda name: set(errnos).isdisjoint(CAUSES[name].errnos))
        entries = _of_wording(wording._replace(causes=" ".join(causes)))
    entries += _of_statuses(statuses.found_in(message))
    if not entries:
        return []
    return [*(_of_errno(name)[0]._replace(check="") for name in errnos), *entries]


def _of_statuses(numbers: list[int]) -> list[Entry]:
    entries = []
    for number in numbers:
        name, text, meaning, check = STATUSES[number]
        entries.append(Entry(f"{name} (RDMA completion status {number}: {text})", meaning, check))
    return [*entries, _UNSEEN_COMPLETIONS] if entries else []


def _of_rdma_word(name: str) -> list[Entry]:
    tables = (
        ("an RDMA CM message", "", vocabulary.MESSAGES),
        ("an RDMA CM state", "IB_CM_", vocabulary.CM_STATES),
        ("an rdma_cm event", "RDMA_CM_EVENT_", vocabulary.EVENTS),
    )
    return [
        Entry(f"{short} ({what})", table[short])
        for what, prefix, table in tables
        if (short := name.removeprefix(prefix)) in table
    ]


def _of_reject(name: str) -> list[Entry]:
    """By name, or as "rej 28"."""
    asked = re.sub(r"^(IB_CM_)?REJ(ECT(ED)?)?_?", "", name)
    return [
        Entry(f"REJ {number} {reason.name} (an RDMA reject reason)", reason.meaning, reason.check)
        for number, reason in vocabulary.REJECT_REASONS.items()
        if asked == reason.name or (asked == str(number) and asked != name)
    ]


def _of_errno(word: str) -> list[Entry]:
    numbers = {name: number for number, name in errno.errorcode.items()}
    digits = word.removeprefix("-")
    number = int(digits) if digits.isdecimal() and len(digits) < 5 else numbers.get(word.upper())
    if number is None or number not in errno.errorcode:
        return []
    name = errno.errorcode[number]
    behind = [cause for cause in CAUSES.values() if name in cause.errnos]
    behind.sort(key=lambda cause: cause.errnos[0] != name)  # first those that usually give it
    causes = [*map(_of_cause, behind)]
    check = "It has the causes below; a trace says which." if causes else ""
    return [Entry(f"{name} (errno {number})", os.strerror(number).lower(), check), *causes]
