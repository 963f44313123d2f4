"""Parsers for what users type. Each raises BadValue with the value and an example."""

import errno
import os
import pwd
import re
import socket
import stat
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from datetime import time as time_of_day
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import NamedTuple
lazy from difflib import get_close_matches

from cmtrace.errors import BadValue
from cmtrace.events import NS_PER_S
from cmtrace.model.containers import UNIT_ENDINGS

Network = IPv4Network | IPv6Network
#: One value, several, or a comma list as on the command line.
Given = str | int | os.PathLike[str] | Iterable[str | int] | None

_NUMBER = re.compile(r"[0-9]{1,20}")
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}"
_QUANTITY = re.compile(r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+) ?([a-zµ]*)")
_NS_IN = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": NS_PER_S, "": NS_PER_S}
_NS_IN |= {"m": 60 * NS_PER_S, "min": 60 * NS_PER_S, "h": 3600 * NS_PER_S, "d": 86400 * NS_PER_S}
_BYTES_IN = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix in ("", "b", "ib")
}
NAMED_NAMESPACES = Path("/run/netns")


def _quantity(text: str, units: dict[str, int]) -> int:
    """0 for anything but a positive amount that the kernel can hold."""
    match = _QUANTITY.fullmatch(text.strip().lower())
    amount = round(float(match[1]) * units.get(match[2], 0)) if match else 0
    return amount if amount < 2**63 else 0


def duration_ns(text: str) -> int:
    if ns := _quantity(text, _NS_IN):
        return ns
    raise BadValue(f"{text!r} is not a duration: give one above zero, such as 500ms, 10s or 2h")


def size(text: str) -> int:
    if amount := _quantity(text, _BYTES_IN):
        return amount
    raise BadValue(f"{text!r} is not a size: give one above zero, such as 64K, 8M or 1G")


def instant_ns(text: str) -> int:
    """A date and time, local unless it has an offset; or a duration, meaning that long ago."""
    if text[-1:].isalpha() and (ago := _quantity(text.removesuffix(" ago").lstrip("-"), _NS_IN)):
        return time.time_ns() - ago
    fraction = re.search(r"\.([0-9]+)", text)
    whole = (text.replace(fraction[0], "") if fraction else text).upper()
    try:
        seconds = int(datetime.fromisoformat(whole).astimezone(UTC).timestamp())
    except ValueError, OverflowError:
        raise BadValue(
            f"{text!r} is not a time: give one such as 14:02:11, '2026-03-01 14:02', "
            "2026-03-01T13:02:11Z, or 10m for ten minutes ago"
        ) from None
    return seconds * NS_PER_S + (int(fraction[1][:9].ljust(9, "0")) if fraction else 0)


class TimeOfDay(NamedTuple):
    """The recording decides its day."""

    time: time_of_day
    fraction_ns: int


def instant_or_time_of_day(text: str) -> int | TimeOfDay:
    parts = re.fullmatch(r"(\d\d?)(:\d\d(?::\d\d)?)(?:\.(\d+))?([Zz]|[+-]\d\d:\d\d)?", text)
    if parts and not (parts[3] and parts[2].count(":") == 1):
        hour, rest, fraction, zone = parts.groups("")
        with suppress(ValueError):
            clock = time_of_day.fromisoformat(f"{hour:0>2}{rest}{zone.upper()}")
            return TimeOfDay(clock, int(fraction[:9].ljust(9, "0")))
    return instant_ns(text)


def port_range(text: str) -> range:
    first, dash, last = text.partition("-")
    if _NUMBER.fullmatch(first) and (_NUMBER.fullmatch(last) or not dash):
        low, high = int(first), int(last or first)
        if 1 <= low <= high <= 65535:
            return range(low, high + 1)
        if dash and low > high:
            raise BadValue(f"the range {text!r} runs backwards: write {high}-{low}")
        raise BadValue(f"{text!r} is out of range: ports run from 1 to 65535")
    try:
        port = socket.getservbyname(text)
    except OSError, ValueError:
        raise BadValue(
            f"{text!r} is not a port: give a number, a range such as 9000-9010, "
            "or a name from /etc/services"
        ) from None
    return range(port, port + 1)


def network(text: str) -> Network:
    try:
        parsed = ip_network(text.removeprefix("[").removesuffix("]"), strict=False)
    except ValueError:
        raise BadValue(
            f"{text!r} is not an address: give one such as 192.0.2.7, 10.0.0.0/8 or 2001:db8::/32"
        ) from None
    if isinstance(parsed, IPv6Network) and (mapped := parsed.network_address.ipv4_mapped):
        return IPv4Network((mapped, parsed.prefixlen - 96))
    return parsed


def positive(text: str) -> int:
    if _NUMBER.fullmatch(text) and 0 < int(text) < 2**31:
        return int(text)
    raise BadValue(f"{text!r} is not a count: give a whole number above zero")


def listen_address(text: str) -> tuple[str, int]:
    """Without an address it is loopback. Port 0 takes any free one."""
    host, _, port = text.rpartition(":")
    if _NUMBER.fullmatch(port) and int(port) < 2**16 and "/" not in host:
        with suppress(BadValue):
            address = network(host if host not in ("", "localhost") else "127.0.0.1")
            return str(address.network_address), int(port)
    raise BadValue(f"{text!r} is not an address and port: give 127.0.0.1:9747 or [::]:9747")


def pid(text: str) -> int:
    if _NUMBER.fullmatch(text) and 0 < int(text) <= 2**22:
        return int(text)
    raise BadValue(f"{text!r} is not a process id: give a number, or use --comm for a name")


def comm(text: str) -> bytes:
    """The kernel keeps the first 15 bytes of a name."""
    return os.fsencode(text)[:15]


def uid(text: str) -> int:
    if _NUMBER.fullmatch(text) and int(text) < 2**32:
        return int(text)
    try:
        return pwd.getpwnam(text).pw_uid
    except KeyError, ValueError:
        raise BadValue(f"{text!r} is not a user here: give a user's name or number") from None


def cgroup(text: str) -> str:
    """The path below the root of its tree, as /proc/PID/cgroup has it."""
    below_root = re.sub(r"^/sys/fs/cgroup(/unified|/pids|/systemd|/memory)?(?=/|$)", "", text)
    return os.path.normpath("/" + below_root.lstrip("/"))


def container(text: str) -> str:
    """A name, or the start of an id."""
    # kubectl prints containerd://ID, and `docker inspect` /NAME.
    bare = text.rpartition("://")[2].removeprefix("/")
    if re.fullmatch(_NAME, bare):
        return bare
    raise BadValue(f"{text!r} is not a container: give its name, its id, or the start of its id")


def pod(text: str) -> str:
    if re.fullmatch(f"({_NAME}/)?{_NAME}", text):
        return text
    raise BadValue(f"{text!r} is not a pod: give NAME or NAMESPACE/NAME, such as shop/web-7d4b9")


def unit(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9:_.@\\-]{1,255}", text):
        raise BadValue(f"{text!r} is not a unit: give one such as nginx or session-3.scope")
    if text.endswith((".timer", ".target", ".path", ".device", ".automount")):
        raise BadValue(f"{text!r} has no processes: give the service that it starts")
    return text if text.endswith(UNIT_ENDINGS) else f"{text}.service"


def errno_name(text: str) -> str:
    """As events have it: of two names for one number, that of errno.errorcode."""
    digits, name = text.removeprefix("-"), text.upper()
    if _NUMBER.fullmatch(digits) and 0 < int(digits) < 4096:
        return errno.errorcode.get(int(digits), str(int(digits)))
    known = {each: number for each, number in vars(errno).items() if each.startswith("E")}
    if number := known.get(name) or known.get(f"E{name}"):
        return errno.errorcode[number]
    close = get_close_matches(name, known, n=1)
    hint = f"did you mean {close[0]}?" if close else "give one such as ECONNREFUSED or 111"
    raise BadValue(f"{text!r} is not an errno: {hint}")


def netns(text: str) -> int:
    """A name from `ip netns`, a path, or an inode number."""
    path = Path(text) if "/" in text else NAMED_NAMESPACES / text
    try:
        status = path.stat()
    except (OSError, ValueError) as error:
        number = text.removeprefix("net:[").removesuffix("]")
        if _NUMBER.fullmatch(number) and 0 < int(number) < 2**32:
            return int(number)
        if isinstance(error, PermissionError):
            raise BadValue(f"cannot read the namespace {text!r}: give its inode number") from None
    else:
        if (
            stat.S_ISREG(status.st_mode)
            and status.st_dev == Path("/proc/self/ns/net").stat().st_dev
        ):
            return status.st_ino
    raise BadValue(
        f"{text!r} is not a network namespace: give a name from `ip netns`, "
        "a path such as /proc/812/ns/net, or an inode number"
    )


def choice(text: str, choices: Collection[str], noun: str) -> str:
    if text in choices:
        return text
    close = get_close_matches(text.lower(), choices, n=1)
    hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"
    raise BadValue(f"{text!r} is not {noun}: {hint}")


def parse_option[T](name: str, parse: Callable[[str], T], given: object) -> T:
    # str() would write a small float as 1e-05.
    text = f"{given:.9f}" if isinstance(given, float) and 0 < given < 1e-4 else str(given)
    try:
        return parse(text)
    except BadValue as error:
        raise BadValue(str(error), option=name) from None


def parse_list[T](name: str, parse: Callable[[str], T], given: Given) -> tuple[T, ...]:
    if given is None:
        return ()
    parsed = []
    for item in [given] if isinstance(given, str | int | os.PathLike) else given:
        words = [word.strip() for word in str(item).split(",")]
        if not all(words):
            raise BadValue(f"{item!r} has an empty value: give one, or a comma list", option=name)
        parsed += [parse_option(name, parse, word) for word in words]
    return tuple(dict.fromkeys(parsed))
