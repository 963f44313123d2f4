"""The error messages that programs print, and what each says about a connection."""

import errno
import os
import re
from typing import NamedTuple


class Wording(NamedTuple):
    title: str
    #: Sought in the message, in lower case and with single spaces.
    pattern: str
    meaning: str
    check: str
    #: The causes that can lie behind it, the likeliest first.
    causes: str = ""


_NO_CONNECTION = "no_reply firewall_drop accept_queue_full no_neighbor"
_NO_ANSWER = "unanswered no_ack zero_window mtu_black_hole"
_CUT_SHORT = "unanswered process_died peer_reset data_after_close"
_TRACE = "It has the causes below; a trace says which."

# fmt: off
#: What cmtrace does not trace. These win over an errno in the same message, as in "lookup db on
#: 192.0.2.53:53: connection refused".
UNSEEN = [
    Wording("A name lookup failed",
            r"could not resolve|couldn't resolve|could not be resolved|name or service not known"
            r"|failure in name resolution|no such host\b|unknown ?host|getaddrinfo|gaierror"
            r"|\benotfound|\beai_|nxdomain|servfail|could not translate host name|host not found"
            r"|nodename nor servname|no address associated|server misbehaving|\bdns\b"
            r"|resolving timed out|name.?not.?resolved|\blookup \S+( on \S+)?:|curl: \(6\)",
            "the name did not become an address, so no connection was tried. cmtrace does not see "
            "name lookups",
            "Run `getent hosts NAME` or `dig NAME` in the process's namespace, and read its "
            "/etc/resolv.conf."),
]
#: These also come with an errno or a time-out, which is then explained too.
ABOVE_TCP = [
    Wording("A TLS error",
            r"\b(open)?ssl|\btls|x509|certificate|\bcert_|pkix|handshake.failure"
            r"|wrong.version.number|curl: \((35|51|58|60)\)",
            "the connection opened, and TLS failed on it. cmtrace does not see TLS, only how the "
            "connection then ended",
            "Run `openssl s_client -connect HOST:PORT -servername NAME`. If the handshake hangs "
            "or is cut off, a trace can still show why."),
]
#: Programs' own words. Only the first that matches is explained.
WORDINGS = [
    Wording("A connect timed out",
            r"dial tcp.*(timeout|timed out)|connect(ion)?.?timeout|connect timed out"
            r"|timed out.* while connecting|timeout expired|failed to connect.*timeout",
            "the program's own time-out passed before the connection opened",
            _TRACE, f"{_NO_CONNECTION} abandoned"),
    Wording("No answer came in time",
            r"(read|write) tcp.*timeout|read.?timeout|read timed out|timed out.* while (read|send)"
            r"|awaiting (response )?headers|timed out after.*bytes received|esockettimedout",
            "the connection was open, and the program's own time-out passed while it waited",
            _TRACE, _NO_ANSWER),
    Wording("The peer closed before it had answered",
            r"socket hang up|prematurely closed|premature (close|eof)|empty reply from server"
            r"|closed the connection unexpectedly|remote end closed|remotedisconnected"
            r"|unexpected (eof|end of (file|stream))|(^|: )eof$|nohttpresponse|failed to respond"
            r"|terminated unexpectedly|other side closed|server has gone away|lost connection to"
            r"|incompleteread|transfer closed with|closed by (the )?(remote|peer|foreign|server)"
            r"|server (closed idle|disconnected)|curl: \((18|52)\)",
            "the connection ended while this program was waiting for data",
            _TRACE, _CUT_SHORT),
    Wording("The program closed its own socket",
            r"use of closed network connection|socket (is )?closed|closedchannelexception",
            "another part of the same program had closed it, often after a time-out",
            "Look for an earlier error in its log."),
]
#: What RDMA's programs and the kernel say when set-up fails. Statuses of completions are apart.
RDMA = [
    Wording("RDMA memory or queues could not be had",
            r"ibv_(reg_(dmabuf_)?mr|create_(qp|cq))\w*(\([^)]*\))? failed|rlimit_memlock"
            r"|(couldn't|failed to|unable to) (allocate|register|create) (mr|qp)\b",
            "RDMA locks its buffers and queues in memory, and the limit on that is often too low",
            "Check the limit inside the job: a service, container or batch job has its own. With "
            "'Bad address' or 'Invalid argument', suspect the buffer or the sizes instead; GPU "
            "memory needs nvidia-peermem or DMA-BUF.",
            "resource_limit"),
    Wording("A queue pair could not be connected",
            r"ibv_modify_qp(\([^)]*\))? failed|failed to modify qp.{0,20} to rt[rs]\b"
            r"|failed to modify qp$",
            "this host refused to change its state, most often to RTR, where the kernel looks up "
            "the GID, the route and the peer's MAC address",
            _TRACE, "bad_gid no_neighbor no_route port_down"),
    Wording("An NVMe target refused the login",
            r"connect invalid data parameter(, (subsys|host)nqn|$)"
            r"|connect (by host \S+ )?for subsystem .{0,230}not allowed"
            r"|connect request for invalid subsystem",
            "the connection opened, and the target does not have the subsystem or allow the host",
            "NVMe over TCP says the same, and has the same fix.", "login_refused"),
    Wording("NVMe gave its connections up", r"(^|nvme\d+: )starting error recovery",
            "a command timed out or a queue failed, so the host closes every queue and reconnects",
            "The lines before it in `dmesg` say which. NVMe over TCP says the same: trace its "
            "port for the cause.",
            "transport_error port_down address_removed"),
]
#: These say little, so they are explained only if the message has nothing more exact.
VAGUE = [
    Wording("HTTP 502, Bad Gateway", r"(?<![\w.:/-])502(?![\w/-]|[.:]\d)|bad gateway",
            "a proxy could not connect to its upstream, or got no whole answer from it",
            "Trace the proxy: its connection to the upstream has the cause.",
            "no_listener unanswered process_died peer_reset"),
    Wording("HTTP 503, Service Unavailable",
            r"(?<![\w.:/-])503(?![\w/-]|[.:]\d)|service unavailable|no (live|healthy) upstream",
            "a proxy has no upstream that passes its checks, or the server itself said so",
            "Trace the proxy: its health checks have the cause.",
            "no_listener no_reply accept_queue_full"),
    Wording("HTTP 504, Gateway Timeout",
            r"(?<![\w.:/-])504(?![\w/-]|[.:]\d)|gateway time.?out|upstream timed out",
            "a proxy gave up waiting for its upstream to connect or to answer",
            "Trace the proxy: its connection to the upstream has the cause.",
            f"unanswered {_NO_CONNECTION}"),
    Wording("A time-out", r"timed? ?out|deadline exceeded|curl: \(28\)",
            "the program gave up waiting, for the connection to open or for an answer on it",
            _TRACE, f"{_NO_CONNECTION} {_NO_ANSWER}"),
    Wording("A connect failed", r"(could not|couldn't|failed to|unable to|cannot|can't) connect"
            r"|curl: \(7\)",
            "the connection did not open, and the message does not say why",
            _TRACE, "no_listener firewall_reject no_route no_neighbor"),
]
#: Other words for an errno than this C library's: those of Java, Node, musl and the BSDs.
_OTHER_WORDS = {
    "ECONNRESET": r"connection (was )?reset|reset by peer|forcibly closed",
    "ECONNREFUSED": r"connection refused|actively refused",
    "ECONNABORTED": r"connection abort",
    "EADDRINUSE": r"address in use|port is already allocated",
    "EADDRNOTAVAIL": r"address not available|can't assign requested address",
    "EHOSTUNREACH": r"host (is )?unreachable|noroutetohost",
    "ENETUNREACH": r"network unreachable",
    "EMFILE": r"too many open files(?! in system)|no file descriptors available",
    "EPIPE": r"brokenpipe|sigpipe",
}
# fmt: on


def normalised(message: str) -> str:
    return " ".join(message.lower().split()).strip("\"'`“”‘’ .")  # noqa: RUF001


def first_match(wordings: list[Wording], message: str) -> Wording | None:
    return next((each for each in wordings if re.search(each.pattern, message)), None)


def errnos_in(message: str) -> list[str]:
    """Those that it has by name, by number or in words."""
    words = set(re.findall(r"\w+", message))
    numbers = re.findall(r"(?:errno|os error)[ =:]*-?(\d{1,3})\b", message)
    texts = {name: os.strerror(number).lower() for number, name in errno.errorcode.items()}
    found = [name for name, pattern in _OTHER_WORDS.items() if re.search(pattern, message)]
    found += [name for name in texts if name.lower() in words]
    said = {n: text for n, text in texts.items() if re.search(rf"\b{re.escape(text)}\b", message)}
    # "No such device" is a part of "No such device or address".
    found += [n for n, text in said.items() if sum(text in other for other in said.values()) == 1]
    # Words are surer, as the number may be another system's.
    found = found or [errno.errorcode[n] for n in map(int, numbers) if n in errno.errorcode]
    return list(dict.fromkeys(found))
