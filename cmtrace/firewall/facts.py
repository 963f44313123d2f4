"""What rules depend on beside the packet, asked of the kernel in the calling thread's namespace."""

import re
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from cmtrace.host import conntrack, links, procnet, routes

NET = Path("/proc/thread-self/net")
Answers = dict[tuple[Callable[..., Any], tuple[Hashable, ...]], Any]


class Facts:
    """Notes what one judgement rests on, so that it can be reused for as long as that holds."""

    def __init__(self, known: Answers) -> None:
        self._known = known
        self.used: Answers = {}

    def ask[T](self, question: Callable[..., T], *arguments: Hashable) -> T:
        key = question, arguments
        if key not in self._known:
            self._known[key] = question(*arguments)
        answer: T = self._known[key]
        self.used[key] = answer
        return answer

    def agree_with(self, earlier: Answers) -> bool:
        return all(self.ask(key[0], *key[1]) == answer for key, answer in earlier.items())

    def link(self, ifindex: int | None) -> links.Link | None:
        return self.ask(links.link, ifindex) if ifindex else None


def _text(path: Path) -> str | None:
    try:
        return path.read_text()
    except OSError:
        return None


def route(daddr: str, saddr: str | None = None, mark: int = 0) -> routes.Decision:
    return routes.get(daddr, saddr, mark=mark)


def addresses_of(ifindex: int) -> list[str]:
    return [each.address for each in links.addresses() if each.ifindex == ifindex]


def conntrack_may_have_dropped() -> bool:
    """By its own counters. A kernel without them still shows whether it is in use here."""
    if counts := conntrack.drop_counts():
        return any(counts)
    return bool(procnet.setting("netfilter/nf_conntrack_count"))


def ipvs_ports() -> frozenset[int]:
    """Those of its services. One that takes any port, or goes by a mark, is 0."""
    services = re.findall(r"^(?:FWM|[A-Z]+ +\S+:([0-9A-F]{4})) ", _text(NET / "ip_vs") or "", re.M)
    return frozenset(int(port or "0", 16) for port in services)


def bridges_call_iptables(ip_version: int) -> bool | None:
    """None without br_netfilter. If False, a bridge may still have an option of its own."""
    tool = "iptables" if ip_version == 4 else "ip6tables"
    setting = procnet.setting(f"bridge/bridge-nf-call-{tool}")
    return None if setting is None else bool(setting)
