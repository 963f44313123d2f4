"""From a record's bytes to its cause and sentence. tests/live shows that the kernel gives them."""

import ctypes
from collections import Counter

import pytest

from cmtrace.causes import CAUSES
from cmtrace.drops import DROPS
from cmtrace.firewall.finding import Finding
from cmtrace.host.conntrack import State
from cmtrace.host.paths import Entry, Path, Route
from cmtrace.loader.btf import filled
from cmtrace.session.owners import Owner
from cmtrace.tcp import causes, lookups
from cmtrace.tcp.lookups import Holder, Queue
from tests.unit.tcp_records import (
    DROP_NUMBERS,
    NOW_NS,
    OUTCOMES,
    TYPES,
    address,
    call,
    decode,
    ending,
    failed,
    listener,
    record,
    section,
    stalled,
)

CLIENT, SERVER = ("192.0.2.1", 40000), ("192.0.2.2", 5432)
THERE = "run `cmtrace --port 5432` on 192.0.2.2"
SYN = "the SYN to 192.0.2.2:5432"
ROUTE = "the route leaves by eth0 for 192.0.2.254"
NGINX = Owner(9, "nginx")
RPING = {"rdma_listener": Owner(812, "rping")}


def path(arrives=None, leaves=False, to=SERVER, virtual=False, entries=(), xdp=()):
    routes = (Route(1, "eth0", None, "192.0.2.254"),)
    return {"follow": Path(routes, arrives, leaves, CLIENT, to, virtual, entries, xdp)}


def left_by_server(error, evidence, state="ESTABLISHED", signal=0):
    """Its testimony, of a moment before."""
    head = TYPES.struct("record").from_buffer_copy(
        ending(error, evidence, state=state).ljust(ctypes.sizeof(TYPES.struct("record")), b"\0")
    )
    outcome = OUTCOMES.read(bytes(head.id.outcome))
    facts = NGINX, 2, SERVER, CLIENT, NOW_NS - 1, 5, signal
    return {"testimony": lookups.Testimony(outcome, *facts)}


def site(netns=2, **members):
    return {"drop_netns": netns} | {name: text.encode() for name, text in members.items()}


def filtered(evidence="drop_inbound", hook="forward", **more):
    """A failed connect whose SYN netfilter dropped in a router."""
    packet = {"saddr": address("198.51.100.1"), "daddr": address("192.0.2.2"), "protocol": 6}
    packet |= {"sport": 50000, "dport": 5432, "device_index": 2, "route_index": 3}
    place = site(in_device="lan", out_device="wan")
    sections = {"drop_site": place, "filtered_packet": packet} | more
    return failed("ETIMEDOUT", evidence, "NETFILTER_DROP", hook=hook, **sections)


AWAY = path(leaves=True)
THROUGH = "on its way through netns 2 (forward, from lan to wan)"
AFTER_NAT = {"evidence": "drop_inbound by_conntrack", "hook": "postrouting"}
AFTER_NAT |= {"tracking": {"status_bits": 0x190}}
LEAVING = THROUGH.replace("forward", "postrouting")
SILENCE = {"silence": {"before_write_ns": 300 * 10**9}}
FORGOT = "a NAT, firewall or balancer on the way forgot the connection"
PEER = {"pid": 9, "netns": 2, "comm": b"nginx"}
WAITED = {"answer_wait": {"waited_ns": 2 * 10**9}}
LOSS = {"loss": {"sent": 200, "resent": 105}}
UNACKED = "3,500 bytes went unacknowledged for 3.20 s"
SHUT = "its window has been shut for 3.20 s, with 3,500 bytes waiting here"
TAIL = {"missing_bytes": 2896}
ONLY_TAIL = "only the short tail arrived, and for 3.20 s not the 2,896 bytes before it"
TOO_BIG = f"{DROPS['PKT_TOO_BIG'].meaning} (PKT_TOO_BIG); {DROPS['PKT_TOO_BIG'].check}"
TOO_BIG = f"; this host dropped its packets on its way out: {TOO_BIG}".replace("ADDRESS", SERVER[0])
RANGE = {"lowest": 32768, "highest": 60999}
HOLDER = bytes(filled(TYPES.struct("owner"), {"pid": 9, "flags": 1})).replace(
    bytes(15) + b"\1", b"redis".ljust(15, b"\0") + b"\1"
)
PROHIBITED = {"type": 3, "code": 13, "sender": address("192.0.2.9")}
QUEUE = {"depth": 129, "limit": 128, "somaxconn": 128}
EARLIER = {"drops": 1, "reason": DROP_NUMBERS["NETFILTER_DROP"]}
RETRIED = {"resends": {"retries": 2}}

# fmt: off
#: The record, the cause, the sentence, and what can be found out about the host.
CASES = [
    (call("connect", "EADDRNOTAVAIL", "port_sought no_port", port_range=RANGE), "ports_exhausted",
     "no port of 32768-60999 (net.ipv4.ip_local_port_range) is free towards 192.0.2.2:5432"),
    (call("connect", "EADDRNOTAVAIL", "port_sought no_port", port_range=RANGE), "ports_exhausted",
     "no port of 32768-60999 (net.ipv4.ip_local_port_range) is free towards 192.0.2.2:5432; of the "
     "sockets that hold them: 28,000 in TIME_WAIT, 232 in CLOSE_WAIT (nginx, pid 9)",
     {"port_holders": Counter({Holder("TIME_WAIT"): 28_000, Holder("CLOSE_WAIT", NGINX): 232})}),
    (call("connect", "EADDRNOTAVAIL", "port_sought"), "address_in_use",
     "a connection from 192.0.2.1:40000 to 192.0.2.2:5432 exists, or is in TIME_WAIT"),
    (call("listen", "EADDRINUSE", "in_bind"), "address_in_use",
     "0.0.0.0:5432 is held by a listener (postgres, pid 812)", listener("0.0.0.0")),
    (call("listen", "EADDRINUSE", port_holder={"owner": HOLDER, "address": address("::")}),
     "address_in_use", "[::]:5432 is held by a bound socket (redis, pid 9)"),
    (call("listen", None, "port_sought"), "address_in_use",
     "port 5432 is held by no known listener; look for a connection, perhaps in TIME_WAIT, with "
     "`ss -tanp sport = :5432`"),
    (call("connect", None, "port_sought"), None, "connect failed before any packet was sent"),
    (call("connect", "ENETUNREACH"), "no_route", "no route to 192.0.2.2 in this namespace"),
    (call("connect", "EADDRNOTAVAIL"), "address_unavailable",
     "no local address can reach 192.0.2.2"),
    (call("listen", "EADDRNOTAVAIL", "in_bind"), "address_unavailable",
     "192.0.2.2 is not an address of this namespace"),
    (call("listen", "EACCES", "in_bind"), "not_permitted",
     "bind to 192.0.2.2:5432 was not permitted"),
    (call("accept", "ENFILE"), "fd_limit",
     "the system is at its limit of open files, so connections to 192.0.2.2:5432 stay queued"),
    (call("connect", "EINVAL"), None, "connect failed: Invalid argument"),

    (failed("ETIMEDOUT", "accept_queue_full", full_queue=QUEUE), "accept_queue_full",
     "the accept queue was full: 129 waiting, backlog 128, capped by net.core.somaxconn"),
    (record("reject", "failed syn_queue_full", full_queue=QUEUE), "syn_queue_full",
     "the listener had 129 half-open connections, backlog 128, and no SYN cookies"),
    (failed("ETIMEDOUT", "conntrack_full", "NETFILTER_DROP"), "conntrack_full",
     f"the connection tracking table had no room for {SYN} on its way out"),
    (failed("ECONNREFUSED", "reset_received drop_inbound", "NETFILTER_DROP", hook="input"),
     "firewall_reject",
     f"netfilter discarded {SYN} as it arrived (input), and answered with a reset"),
    (failed("EHOSTUNREACH", "", "NETFILTER_DROP"), "firewall_reject",
     f"netfilter discarded {SYN} on its way out, and answered with an ICMP error"),
    (failed("ETIMEDOUT", "drop_of_reply drop_inbound", "NETFILTER_DROP", hook="prerouting"),
     "firewall_drop",
     "netfilter discarded the SYN-ACK from 192.0.2.2:5432 as it arrived (prerouting)"),
    (failed(None, "", "NETFILTER_DROP"), "firewall_drop",
     f"netfilter discarded {SYN} on its way out; the application gave up"),
    (record("connect", "retried", None, "NETFILTER_DROP", **RETRIED), "firewall_drop",
     f"connected after 2 retries: netfilter discarded {SYN} on its way out"),
    (record("connect", "retried", **RETRIED), None, "connected after 2 retries"),
    (failed("ECONNREFUSED", "reset_received", "NO_SOCKET"), "no_listener",
     "nothing listens on 192.0.2.2:5432"),
    (failed("ECONNREFUSED", "reset_received", "NO_SOCKET"), "no_listener",
     "port 5432 is open on 127.0.0.1 only (postgres, pid 812)", listener("127.0.0.1")),
    (failed("ECONNREFUSED", "reset_received", "NO_SOCKET"), "no_listener",
     "nothing listens on 192.0.2.2:5432; its listener (postgres, pid 812) closed 4.00 s earlier",
     listener("0.0.0.0", NOW_NS - 4 * 10**9)),
    (failed("ECONNREFUSED", "reset_received", "NO_SOCKET"), "no_listener",
     "port 5432 is open for RDMA only (rping, pid 812)", RPING),
    (record("reject", "failed", None, "NO_SOCKET"), "no_listener",
     "port 5432 is open for RDMA only (nvmet_rdma)", {"rdma_listener": Owner(comm="nvmet_rdma")}),
    (failed("ECONNREFUSED", "reset_received", "NO_SOCKET"), "no_listener",
     "port 5432 is open on 127.0.0.1 only (postgres, pid 812)", listener("127.0.0.1") | RPING),
    (failed("ECONNREFUSED", "reset_received", "NO_SOCKET"), "no_listener",
     "nothing listens on 192.0.2.2:5432; its listener (postgres, pid 812) closed 4.00 s earlier",
     listener("0.0.0.0", NOW_NS - 4 * 10**9) | RPING),
    (failed("ECONNREFUSED", "", "NO_SOCKET", destination={"address": address("::1"), "port": 80}),
     "no_listener", "nothing listens on [::1]:80 (after DNAT)"),
    (failed("ECONNREFUSED", "reset_received", "NO_SOCKET"), "no_listener",
     "nothing listens on 192.0.2.2:5432; 0.0.0.0:5432 has a listener (postgres, pid 812) in netns "
     "2, which has 192.0.2.2 too", listener("0.0.0.0", netns=2) | {"address_holders": [(2, "e")]}),
    (failed("ECONNREFUSED", "", "NO_SOCKET",
            destination={"address": address("127.0.0.1"), "port": 5432, "netns": 1}), "no_listener",
     "nothing listens on 127.0.0.1:5432 (after DNAT), which is this namespace's own loopback; "
     "0.0.0.0:5432 has a listener (postgres, pid 812) in netns 2", listener("0.0.0.0", netns=2)),
    (failed("EHOSTUNREACH", "icmp", "NEIGH_FAILED",
            drop_site=site(1, out_device="br-1", out_kind="bridge")), "no_neighbor",
     f"the next hop for {SYN}, 192.0.2.2, did not answer ARP or neighbour discovery; the route "
     "leaves by br-1, a bridge; 192.0.2.2 is an address of netns 3 (on eth0)",
     {"address_holders": [(3, "eth0")]}),
    (failed("EHOSTUNREACH", "ipv6", "NOT_SPECIFIED",
            drop_site=site(1) | {"gateway": address("fe80::1")}), "no_neighbor",
     f"the next hop for {SYN}, fe80::1, did not answer ARP or neighbour discovery"),
    (failed("EHOSTUNREACH", "icmp", icmp_error=PROHIBITED), "icmp_error",
     f"{SYN} was answered with ICMP administratively prohibited (type 3, code 13) from 192.0.2.9"),
    (failed("ETIMEDOUT", "", "IP_RPFILTER"), "rp_filter",
     f"rp_filter dropped {SYN} on its way out: the route back to its sender uses another device"),
    (failed("ETIMEDOUT", "", "TCP_MD5FAILURE"), "auth_mismatch",
     f"{SYN} failed the signature check (TCP_MD5FAILURE)"),
    (failed("ETIMEDOUT", "drop_inbound", "TC_INGRESS", drop_site=site(in_device="eth1")),
     "kernel_drop", f"the kernel dropped {SYN} as it arrived in netns 2 (on eth1): "
     f"{DROPS['TC_INGRESS'].meaning} (TC_INGRESS); see `tc -s filter show dev eth1 ingress` and "
     "`bpftool net`"),
    (failed("ETIMEDOUT", "", "OF_A_LATER_KERNEL"), "kernel_drop",
     f"the kernel dropped {SYN} on its way out: OF_A_LATER_KERNEL"),
    (failed("ETIMEDOUT", "", "NOT_SPECIFIED"), "kernel_drop",
     f"the kernel dropped {SYN} on its way out: vxlan_xmit() dropped it, and gives no reason "
     "(NOT_SPECIFIED)", {"function": "vxlan_xmit"}),
    (failed("ETIMEDOUT", "drop_inbound bridged hairpin", "NOT_SPECIFIED", hook="bridge",
            drop_site=site(in_device="veth3")), "kernel_drop",
     f"NAT sent {SYN} back to its sender, and the bridge in netns 2 dropped it: hairpin mode is "
     "off on port veth3"),
    (record("connect", "retried old_socket", None, "TCP_INVALID_SYN", old_socket={}, **RETRIED),
     "tuple_in_use", f"connected after 2 retries: {SYN} met an old socket with the same addresses "
     "and ports, in CLOSE_WAIT (nginx, pid 9)", left_by_server("EPIPE", "", "CLOSE_WAIT")),
    (record("reject", "failed old_socket", None, "TCP_RFC7323_TW_PAWS", old_socket={}),
     "tuple_in_use", f"{SYN} met an old socket with the same addresses and ports, in TIME_WAIT"),

    (filtered(), "firewall_drop", f"netfilter discarded {SYN} {THROUGH}; the rule is `A`",
     {"finding": Finding("A")}),
    (filtered(), "firewall_reject",
     f"netfilter discarded {SYN} {THROUGH}, and answered with an ICMP error; the rule may be `A` "
     "or `B`, or one of 4 others",
     {"finding": Finding(candidates=("A", "B"), rejects=True, more_candidates=4)}),
    (filtered(), "firewall_drop",
     f"netfilter discarded {SYN} {THROUGH}; the rule is unknown: nft is not installed",
     {"finding": Finding(unread="nft is not installed")}),
    (filtered(), "firewall_drop",
     f"netfilter discarded {SYN} {THROUGH}; no rule matches it now, so the rules have changed, or "
     "a program or queue did it", {"finding": Finding(none_matches=True)}),
    (filtered(), "conntrack_full", f"the connection tracking table had no room for {SYN} {THROUGH}",
     {"finding": Finding(none_matches=True), "conntrack": State(8, 8, 1, 0)}),
    (filtered(), "no_listener",
     "192.0.2.2:5432 is an IPVS service in netns 2, and has no real server to take it",
     {"finding": Finding(none_matches=True), "real_servers": 0}),
    (filtered(**AFTER_NAT), "conntrack_drop",
     f"connection tracking dropped {SYN} {LEAVING}: no source port was free for NAT, and another "
     "flow has 198.51.100.1:50000", {"finding": Finding(none_matches=True)}),
    (filtered(**AFTER_NAT), "firewall_drop",
     f"netfilter discarded {SYN} {LEAVING}; the rule is `A`", {"finding": Finding("A")}),

    (failed("ECONNABORTED"), "destroyed", "another process destroyed the socket"),
    (failed("ETIMEDOUT", "incomplete"), None,
     "the cause is unknown: this host was dropping more packets than could be recorded"),
    (failed("ECONNREFUSED", "reset_received"), "refused",
     f"192.0.2.2:5432 answered with a reset; {ROUTE}; {THERE} to see why", AWAY),
    (failed("ECONNREFUSED", "reset_received"), "refused",
     "192.0.2.2:5432 answered with a reset; that address is virtual: NAT sends it to 10.0.0.5:80",
     path(leaves=True, entries=(Entry(1, 0, CLIENT, SERVER),)) | {"nat_targets": ("10.0.0.5:80",)}),
    (failed("ECONNREFUSED", "reset_received"), "refused",
     "192.0.2.2:5432 answered with a reset; run `cmtrace --port 5432` where 192.0.2.2 is served, "
     "if that is another host"),
    (failed("ETIMEDOUT"), "no_reply",
     f"no answer to 1 SYN; NAT sent it to 10.0.0.5:80; {ROUTE}; run `cmtrace --port 80` on "
     "10.0.0.5 to see if they arrive", path(leaves=True, to=("10.0.0.5", 80), virtual=True)),
    (failed("ETIMEDOUT"), "no_reply",
     "no answer to 1 SYN; that address is virtual, and the real server is not known",
     path(virtual=True)),
    (failed("ETIMEDOUT"), "no_reply",
     "no answer to 1 SYN; 192.0.2.2 is on this kernel, in netns 2, and no drop was seen, but XDP "
     "on eth1 can drop unseen", path(arrives=2, xdp=("eth1",))),
    (failed(None), "accept_queue_full",
     "the accept queue was full: 2 waiting, backlog 1; the application gave up; the listener is "
     "postgres, pid 812",
     path(arrives=2) | listener("::", netns=2) | {"overflowed_queue": Queue(2, 1, 4096)}),
    (failed("ETIMEDOUT", "retried", earlier_drops=EARLIER, **RETRIED), "no_reply",
     f"no answer to 3 SYNs; {ROUTE}; {THERE} to see if they arrive; this host dropped 1 earlier "
     "packet of it (NETFILTER_DROP)", AWAY),
    (failed(None), "abandoned",
     f"the application gave up with no answer to 1 SYN; {ROUTE}; {THERE}", AWAY),
    (record("accept", "retried", None, "OF_A_LATER_KERNEL", peer=PEER, **RETRIED), "kernel_drop",
     "connected after 2 retries of the SYN-ACK: the kernel dropped the last ACK to 192.0.2.2:5432 "
     "on its way out: OF_A_LATER_KERNEL; the client is nginx, pid 9"),

    (ending("ECONNRESET", "late_data"), "data_after_close",
     "data arrived after this end had closed, so the kernel reset the connection"),
    (ending("EPIPE", "reset_received unacked", state="CLOSE_WAIT", unacked_bytes=5),
     "data_after_close", "sent 5 bytes after the peer had closed, and was reset"),
    (ending("ECONNRESET", "reset_received unacked", idle_ns=300 * 10**9), "peer_reset",
     f"the peer reset the connection after 5.0 min of silence; {THERE} to see why", AWAY),
    (ending("ECONNRESET", "reset_received"), "peer_reset",
     "the peer (nginx, pid 9) closed with 5 bytes unread, so its kernel reset the connection "
     "(unread_data)", left_by_server(None, "unread")),
    (ending("ECONNRESET", "reset_received"), "peer_reset",
     "the peer (nginx, pid 9) had closed, and data arrived after that, so its kernel reset the "
     "connection (data_after_close)", left_by_server("ECONNRESET", "orphaned", "FIN_WAIT2")),
    (ending("ECONNRESET", "reset_received unacked", more=SILENCE), "peer_reset",
     f"the first write after 5.0 min of silence was answered with a reset: probably {FORGOT}, or "
     "the peer did", AWAY),
    (ending("ECONNRESET", "reset_received unacked", more=SILENCE | {"peer": PEER}), "peer_reset",
     "the first write after 5.0 min of silence was answered with a reset, but not by the peer "
     f"(nginx, pid 9): {FORGOT}", {"tuple_holder": Holder("ESTABLISHED")}),
    (ending("ETIMEDOUT", "unacked", more=SILENCE, unacked_bytes=5), "retransmit_timeout",
     "5 bytes went unacknowledged after 0 retransmits; it was the first write after 5.0 min of "
     f"silence, so probably {FORGOT}"),
    (ending("ETIMEDOUT", "unacked accept_queue_full"), "accept_queue_full",
     f"the server never took the connection, as {CAUSES['accept_queue_full'].meaning}"),
    (ending("ECONNABORTED"), "destroyed", "another process destroyed the socket"),
    (ending("ETIMEDOUT", "keepalive", "NETFILTER_DROP"), "keepalive_timeout",
     "keepalive probes went unanswered; this host dropped its packets (NETFILTER_DROP) on its way "
     "out"),
    (ending("ETIMEDOUT", "keepalive unacked", retransmits=15), "retransmit_timeout",
     "the FIN went unacknowledged after 15 retransmits"),
    (ending(None, "not_accepted unread"), "never_accepted",
     "the listener closed; this connection had waited in its queue"),
    (ending(None, "unread linger", unread_bytes=1), "unread_data",
     "closed with 1 byte unread, so the kernel reset the connection"),
    (ending(None, "linger"), "linger_abort", CAUSES["linger_abort"].meaning),
    (ending(None), "local_abort", CAUSES["local_abort"].meaning),
    (ending("ETIMEDOUT", "unacked", "PKT_TOO_BIG", unacked_bytes=5), "mtu_black_hole",
     f"5 bytes went unacknowledged after 0 retransmits{TOO_BIG}"),

    (ending(None, "died oom_killed unread", more={"death": {"signal": 9}}, unread_bytes=5),
     "process_died", "the process was killed by the OOM killer (SIGKILL) with the connection "
     "open and 5 bytes unread"),
    (ending("ECONNRESET", "reset_received"), "peer_reset",
     "the peer (nginx, pid 9) was killed by signal 40, so its kernel reset the connection "
     "(process_died)", left_by_server(None, "died unread", signal=40)),
    (ending(None, "peer_died", more=WAITED), "process_died",
     "the peer (nginx, pid 9) was killed by SIGSEGV (signal 11) with the connection in use, so "
     "what it sent may be cut short", left_by_server(None, "died", signal=11)),
    (ending(None, "unanswered peer_died", more=WAITED), "unanswered",
     "the peer (nginx, pid 9) was killed by SIGKILL (signal 9) 2.00 s after the request, with no "
     "answer (process_died)", left_by_server(None, "died", signal=9)),
    (ending(None, "unanswered", more={"answer_wait": {"waited_ns": 4 * 10**6}}), "unanswered",
     "the server closed just after the request, with no answer"),
    (ending(None, "unanswered closed_locally linger", more=WAITED), "unanswered",
     "the application waited 2.00 s for an answer, and gave up"),
    (record("close", "lossy", **LOSS), "packet_loss", "105 of 200 segments (52%) were resent"),
    (ending("EPIPE", "lossy reset_received unacked", state="CLOSE_WAIT", more=LOSS), "packet_loss",
     "105 of 200 segments (52%) were resent, and the peer closed while data was still on its way"),

    (stalled("zero_window"), "zero_window",
     f"the peer is not reading: {SHUT}; {THERE} to see which process that is", AWAY),
    (stalled("zero_window", kind="close", more={"peer": PEER}), "zero_window",
     f"the peer (nginx, pid 9) is not reading: {SHUT} and 68K unread there; the application "
     "gave up", {"tuple_holder": Holder("ESTABLISHED", unread_bytes=70_000)}),
    (stalled("not_reading"), "not_reading",
     "the application has left 68K unread for 3.20 s, so the peer can send no more"),
    (stalled("no_ack", timeouts=3), "no_ack",
     f"{UNACKED}, through 3 retransmissions; {THERE} to see if it arrives", AWAY),
    (stalled("no_ack", kind="socket"), "no_ack",
     f"{UNACKED}; run `cmtrace --port 5432` to see if this host drops it"),
    (stalled("no_ack", "NETFILTER_DROP"), "firewall_drop",
     f"{UNACKED}: netfilter discarded its traffic on its way out"),
    (stalled("no_ack unrouted"), "no_route",
     f"{UNACKED}: this namespace has no route from 192.0.2.1 to 192.0.2.2 any more"),
    (stalled("hole short_tail", kind="close", error="ETIMEDOUT", **TAIL), "mtu_black_hole",
     f"an MTU black hole is suspected: {ONLY_TAIL}; the kernel gave up"),
    (stalled("no_ack", "PKT_TOO_BIG"), "mtu_black_hole", f"an MTU black hole: {UNACKED}{TOO_BIG}",
     {"is_traced": True}),
    (stalled("hole", **TAIL), "packet_loss",
     "2,896 bytes from the peer went missing for 3.20 s, though what follows it has arrived"),
    (stalled("half_closed died", kind="close", more={"leak": {"sockets": 40, "oldest_ns": 10**10}}),
     "close_wait", "the peer closed 3.20 s ago, and the application had not; it holds 40 "
     "connections of port 5432 in CLOSE_WAIT, the oldest for 10.00 s"),
    (record("socket", "failed", state="SYN_SENT", queues={"retransmits": 2}), "no_reply",
     "no answer to 3 SYNs so far; run `cmtrace --port 5432` to see why"),

    (record("stall"), None, None),
    (record("connect"), None, None),
    (record("close", "closed_locally"), None, None),
]
# fmt: on


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[1])
def test_cause_and_sentence(case):
    raw, cause, sentence, *facts = case
    event = decode(raw, **dict(*facts))
    assert (event.cause, event.detail) == (cause, sentence)


def test_the_table_reaches_every_rule_and_every_cause_of_tcp(monkeypatch):
    reached, rule_for = [], causes.rule_for
    monkeypatch.setattr(causes, "rule_for", lambda o: reached.append(rule_for(o)) or reached[-1])
    for raw, _, _, *facts in CASES:
        decode(raw, **dict(*facts))
    assert [rule.cause for rule in causes.RULES if rule not in reached] == []
    of_tcp = {name for name, cause in CAUSES.items() if "tcp" in cause.protocols}
    assert {rule.cause for rule in causes.RULES} == of_tcp | {None}


def test_a_sections_members_become_the_fields_of_their_names():
    totals = {"bytes_sent": 2**40, "rtt_ns": -1, "retransmits": 3, "unread_bytes": 7}
    close = decode(record("close", totals=totals, destination={"port": 80, "netns": 2}))
    assert (close.bytes_sent, close.rtt_ns, close.retransmits) == (2**40, None, 3)
    assert (close.port, close.netns) == (5432, 1)


def test_phases_that_did_not_happen_are_left_out():
    spent = (ctypes.c_int64 * 8)(5, -1, 7, 11, -1, 13, 36, 0)
    connect = decode(record("connect", phases={"ns": bytes(spent)}))
    assert connect.phases_ns == {"socket": 5, "route": 7, "handshake": 11, "app": 13}
    assert (connect.setup_ns, connect.runqueue_ns) == (36, 0)


@pytest.mark.parametrize("torn", [b"", bytes(24), b"\xff" * 24, section("full_queue", QUEUE)[:16]])
def test_a_torn_section_costs_only_the_facts(torn):
    connect = decode(failed("ETIMEDOUT", "accept_queue_full retried", **RETRIED) + torn)
    assert (connect.cause, connect.retries) == ("accept_queue_full", 2)
    assert connect.detail == CAUSES["accept_queue_full"].meaning
