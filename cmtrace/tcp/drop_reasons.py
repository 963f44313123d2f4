"""The running kernel's reasons for dropping a packet, and what stands in where it gives none.

Such a kernel still says where it freed the packet. bpf/tcp/reasons.h infers a reason from that.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from cmtrace.drops import PREFIX
from cmtrace.errors import Unavailable
from cmtrace.host import privileges, processes, symbols
from cmtrace.host.blind_spots import BlindSpot
from cmtrace.loader import tracefs
from cmtrace.loader.btf import Btf
from cmtrace.loader.kernel_types import KernelTypes
from cmtrace.loader.maps import Map
from cmtrace.tcp.hooks import ALL_DROPS

#: For each enum dropper, the functions that free its packets. A function that ends with that call
#: is known by its caller, and so is one that the compiler has inlined.
_FUNCTIONS = {
    "NETFILTER": "nf_hook_slow nf_hook_slow_list",
    "TCP_INPUT": "tcp_v4_rcv tcp_v6_rcv",
    "IP_INPUT": "ip_rcv_core ip6_rcv_core",
    "ROUTING": "ip_rcv_finish_core",
    "ERROR_ROUTE": "ip_error ip6_pkt_drop ip6_pkt_discard ip6_pkt_discard_out ip6_pkt_prohibit "
    "ip6_pkt_prohibit_out",
    "FORWARDING": "ip_forward ip6_forward",
    "FRAGMENTING": "ip_fragment",
    "IP_OUTPUT": "ip_finish_output ip6_finish_output",
    "NEIGHBOR": "neigh_invalidate arp_error_report ndisc_error_report",
    "NEIGHBOR_QUEUE": "__neigh_event_send",
    "DEVICE_INPUT": "__netif_receive_skb_core",
    "DEVICE_OUTPUT": "__dev_queue_xmit",
    "LIST": "kfree_skb_list",
    "XDP": "netif_receive_generic_xdp do_xdp_generic",
    "BACKLOG": "enqueue_to_backlog",
}
_DROPPERS = {name: dropper for dropper, names in _FUNCTIONS.items() for name in names.split()}
#: The last of the reasons that can be inferred to have come to the kernel.
_LATEST = "IP_INNOROUTES"
#: The numbers of our own start here, far above any kernel's.
_FIRST_OWN = 1 << 30
_ADDRESS_BITS = 64

_CHECK = "drop reasons"
_SHOW_ADDRESSES = "grant CAP_SYSLOG, and set kernel.kptr_restrict below 2"


def _of_kernel(types: KernelTypes) -> dict[str, int]:
    """From the kernel's BTF, or else from the tracepoint's own format."""
    if reasons := types.enum("skb_drop_reason"):
        return {name.removeprefix(PREFIX): number for number, name in reasons.items()}
    with suppress(OSError, Unavailable):
        pairs = re.findall(r'\{ (\d+), "(\w+)" \}', tracefs.read("events/skb/kfree_skb/format"))
        return {name: int(number) for number, name in pairs}
    return {}


def _prefixes(addresses: range) -> Iterator[tuple[int, int]]:
    """The fewest that cover the range: the length and the first address of each."""
    start = addresses.start
    while start < addresses.stop:
        free_bits = min(start & -start, addresses.stop - start).bit_length() - 1
        yield _ADDRESS_BITS - free_bits, start
        start += 1 << free_bits


class DropReasons:
    def __init__(self, kernel_types: KernelTypes, types: Btf) -> None:
        self._types, self._given = types, _of_kernel(kernel_types)
        #: Whether the kernel names few drops, or none.
        self.inferred = _LATEST not in self._given
        self._located = self.inferred and symbols.are_visible()
        #: Without a reason or a place, a loss cannot be told from a spare copy.
        self.usable = bool(self._given) or self._located

        self._used = [name for name, *_ in types.struct("drop_reasons")._fields_]
        own = {name.upper(): _FIRST_OWN + n for n, name in enumerate(self._used)}
        # The first kernels with reasons have NOT_SPECIFIED as 0, which in a record is no drop.
        self._numbers = own | {name: number for name, number in self._given.items() if number}

    def names(self) -> dict[int, str]:
        return {number: name for name, number in self._numbers.items()}

    def settings(self) -> dict[str, object]:
        """Members of struct tcp_settings."""
        enters_all = privileges.NEEDS[privileges.OTHER_NAMESPACES] <= privileges.held()
        return {
            "drop_reasons": {name: self._numbers[name.upper()] for name in self._used},
            "gives_reasons": bool(self._given),
            "infers_reasons": self.inferred,
            "unnamed": self._given.get("NOT_SPECIFIED", 0),
            "only_known_netns": 0 if enters_all else processes.netns("thread-self"),
        }

    def locate(self, droppers: Map) -> None:
        """Tells the programs where the functions are. IPv6's may come later, as a module."""
        numbers = self._types.enum("dropper")
        for name, addresses in symbols.extents(_DROPPERS) if self._located else ():
            for bits, start in _prefixes(addresses):
                key = droppers.key(bits, tuple(start.to_bytes(_ADDRESS_BITS // 8, "big")))
                droppers.store(key, numbers[_DROPPERS[name]])

    def blind_spots(self) -> list[BlindSpot]:
        if not self.inferred:
            return []
        lack = f"this kernel names {'few' if self._given else 'no'} drops"
        if self._located:
            reason = f"{lack}, and cmtrace infers their causes from where they happen"
            unseen = "`drop_reason`, tuple_in_use, and auth_mismatch, which shows as kernel_drop"
            return [BlindSpot(_CHECK, reason, unseen, "use Linux 5.19 or later")]
        reason = f"{lack}, and hides the addresses in /proc/kallsyms that would place them"
        unseen = "the causes of most dropped packets" if self._given else ALL_DROPS
        return [BlindSpot(_CHECK, reason, unseen, _SHOW_ADDRESSES)]
