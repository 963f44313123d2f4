"""The kernel's reasons for dropping a packet, in words.

Events, `cmtrace explain` and docs/causes.md all draw on this table. A meaning covers every use
that the kernel makes of its reason on a TCP packet's way, which is often more than the name says.
"""

from typing import NamedTuple

PREFIX = "SKB_DROP_REASON_"


class Drop(NamedTuple):
    """Both are lower-case clauses with no full stop, to go inside a sentence."""

    meaning: str
    check: str


_QDISC = "see the drops in `tc -s qdisc`"
_CHECKSUM = "suspect checksum offload (`ethtool -k`), or something that rewrites packets"
_CAPTURE = "capture it with `tcpdump -v` to find what made it"
_NEIGHBOR = "see the next hop in `ip neigh`"
_KEYS = "compare the keys, and the peer address that each is set for, on both ends"
_HARMLESS = "it is harmless unless it keeps happening"
_READER = "see with `ss -tm` whether the application reads"
_REWRITTEN = "suspect a NAT that reuses ports too soon, or a middlebox that rewrites numbers"
_TIMESTAMPS = "suspect clients that share an address behind NAT, or a middlebox that rewrites them"
_TUNNEL = "compare `ip -d link` on both ends of the tunnel"
_MEMORY = "look for failed allocations in `dmesg`"

#: Names that share a row mean the same to a user, or belong to different kernel versions.
# fmt: off
_TABLE = [
    ("NOT_SPECIFIED", "the code that dropped it gives no reason",
     "`perf record -g -e skb:kfree_skb` shows the function"),

    # Filters and programs.
    ("NETFILTER_DROP", "a firewall rule, connection tracking or NAT discarded it",
     "see the counters in `nft list ruleset`, `iptables-save -c` and `conntrack -S`"),
    ("TC_INGRESS", "a tc filter or BPF program dropped it on the way in",
     "see `tc -s filter show dev DEVICE ingress` and `bpftool net`"),
    ("TC_EGRESS", "a tc filter or BPF program dropped it on the way out",
     "see `tc -s filter show dev DEVICE egress` and `bpftool net`"),
    ("TC_CHAIN_NOTFOUND TC_COOKIE_ERROR",
     "tc could not find the chain or filter at which it was to go on",
     "see `tc chain show`, and whether the filters were being replaced"),
    ("TC_RECLASSIFY_LOOP", "tc filters sent it round in a loop",
     "look for reclassify and goto actions in `tc filter show`"),
    ("XDP", "an XDP program dropped it, or failed to redirect it",
     "find the program with `bpftool net`"),
    ("BPF_CGROUP_EGRESS", "a cgroup's BPF program refused to let it out",
     "see `bpftool cgroup tree`, and the service's IPAddressDeny"),
    ("SOCKET_FILTER", "a cgroup's BPF program, the socket's filter or a security module refused it",
     "see `bpftool cgroup tree`, the service's IPAddressDeny, and `ss --bpf`"),
    ("SECURITY_HOOK", "a security module refused it",
     "look for an SELinux, AppArmor or Smack denial in the audit log"),
    ("XFRM_POLICY", "an IPsec policy blocks it, or wants it encrypted in another way",
     "see `ip xfrm policy` and /proc/net/xfrm_stat"),

    # Queues and devices.
    ("QDISC_DROP QDISC_DROP_GENERIC", "the device's qdisc was full, or chose to drop it", _QDISC),
    ("QDISC_OVERLIMIT QDISC_DROP_OVERLIMIT FQ_BAND_LIMIT QDISC_DROP_BAND_LIMIT",
     "the device's qdisc was full", _QDISC),
    ("QDISC_CONGESTED QDISC_DROP_CONGESTED CAKE_FLOOD QDISC_DROP_FLOOD_PROTECTION",
     "the device's qdisc dropped it to slow its senders down", _QDISC),
    ("FQ_FLOW_LIMIT QDISC_DROP_FLOW_LIMIT", "its flow had too many packets in the qdisc", _QDISC),
    ("QDISC_DROP_MAXFLOWS", "the device's qdisc had no room for another flow", _QDISC),
    ("FQ_HORIZON_LIMIT QDISC_DROP_HORIZON_LIMIT", "it was due to leave too far in the future",
     "see horizon_drops in `tc -s qdisc`, and what paces or limits the sender"),
    ("QDISC_BURST_DROP", "too many packets were waiting to enter the device's qdisc",
     "see net.core.qdisc_max_burst"),
    ("CPU_BACKLOG", "a CPU's queue of received packets was full",
     "see the second column of /proc/net/softnet_stat, and net.core.netdev_max_backlog"),
    ("DEV_READY", "the device was down or going away, or no program had the tun or tap open",
     "see its state in `ip link`"),
    ("FULL_RING", "the device's ring was full, as when the reader of a tun or tap falls behind",
     "see whether that VM or VPN is stalled, and the device's txqueuelen"),
    ("TAP_FILTER TAP_TXFILTER", "a filter on the tun or tap device refused it",
     "see which addresses the VM or program behind the device accepts"),
    ("DEV_HDR SKB_GSO_SEG SKB_BAD_GSO SKB_CSUM",
     "its offload header was wrong, or segmenting or checksumming it failed",
     "try it with offloads off (`ethtool -K`)"),
    ("RECURSION_LIMIT", "it went through too many nested devices, or round a loop of them",
     "look for a tunnel whose remote end is routed into the tunnel"),
    ("OTHERHOST", "it was sent to another MAC address than the device's",
     "look for a stale entry in the sender's `ip neigh`"),
    ("UNHANDLED_PROTO", "nothing here handles its protocol, VLAN or IPv6 option",
     "compare the VLANs and encapsulation on both ends of the link"),

    # Bridges and tunnels.
    ("BRIDGE_INGRESS_STP_STATE", "the bridge port that it came in by was not forwarding",
     "see the port's state in `bridge link`"),
    ("NO_TX_TARGET VXLAN_NO_REMOTE", "the bridge or VXLAN device had nowhere to send it",
     "see `bridge fdb`, and hairpin, isolated and flood in `bridge -d link`"),
    ("MAC_INVALID_SOURCE", "its source MAC address was zero or multicast",
     "see the sender's address in `ip link`"),
    ("LOCAL_MAC", "it came out of the tunnel with the VXLAN device's own MAC address",
     "look for a loop, or for two hosts with one MAC address"),
    ("VXLAN_VNI_NOT_FOUND", "no VXLAN device here has its VNI", _TUNNEL),
    ("VXLAN_INVALID_HDR", "its VXLAN header has flags that this end does not expect", _TUNNEL),
    ("VXLAN_ENTRY_EXISTS", "its source MAC address is fixed to another remote end",
     "look for a stale entry in `bridge fdb`"),
    ("TUNNEL_TXINFO", "it reached a tunnel in external mode without being told a remote end",
     "see the route or program that should set the tunnel's key"),
    ("IP_TUNNEL_ECN", "the tunnel's packet was marked as congested, and the one inside has no ECN",
     "look for something on the way that rewrites the TOS byte"),

    # Routing.
    ("IP_INNOROUTES", "there is no route to its destination, or one that refuses it",
     "run `ip route get ADDRESS from SOURCE iif DEVICE` there"),
    ("IP_OUTNOROUTES", "there is no route out for it, its answer or its tunnel",
     "run `ip route get ADDRESS` there"),
    ("IP_INADDRERRORS",
     "it is not for a local address, and forwarding is off or its address cannot be forwarded",
     "see `ip address`, net.ipv4.conf.DEVICE.forwarding and net.ipv6.conf.all.forwarding"),
    ("IP_INHDR", "its TTL or hop limit ran out, or its IP header was invalid",
     "look for a routing loop with `tracepath`"),
    ("IP_RPFILTER", "the route back to its source uses another device, or there is none",
     "run `ip route get SOURCE` there, and see rp_filter"),
    ("IP_LOCAL_SOURCE", "it came from outside with a source address that is local here",
     "look for a duplicate address or a loop, and see accept_local"),
    ("IP_LOCALNET", "it had a loopback address on a device that is not the loopback",
     "NAT to or from 127.0.0.0/8 needs net.ipv4.conf.DEVICE.route_localnet"),
    ("IP_INVALID_SOURCE", "its source address is zero, multicast or broadcast",
     "compare the netmasks on both ends, and see any source NAT"),
    ("IP_INVALID_DEST", "its destination is not an address that can be routed to",
     "see any destination NAT, and `ip route get ADDRESS`"),
    ("UNICAST_IN_L2_MULTICAST", "it came in a broadcast or multicast frame",
     "see the sysctl drop_unicast_in_l2_multicast"),
    ("IPV6DISABLED", "the device has IPv6 turned off", "see net.ipv6.conf.DEVICE.disable_ipv6"),
    ("PKT_TOO_BIG", "it is larger than the next link's MTU, and may not be fragmented",
     "compare the MTUs along the path, and let ICMP through or clamp the MSS"),
    ("FRAG_REASM_TIMEOUT FRAG_TOO_FAR", "not all of its fragments arrived in time",
     "look for a firewall that drops fragments, and lower the tunnel's MTU"),

    # Neighbours.
    ("NEIGH_FAILED", "the next hop did not answer ARP or neighbour discovery", _NEIGHBOR),
    ("NEIGH_QUEUEFULL", "too many packets were waiting for the next hop's address", _NEIGHBOR),
    ("NEIGH_DEAD", "the next hop's neighbour entry was being removed", _NEIGHBOR),
    ("NEIGH_HH_FILLFAIL", "the device could not make a link-layer header for it", _NEIGHBOR),
    ("NEIGH_CREATEFAIL", "no neighbour entry could be made, as when the table is full",
     "look for \"neighbor table overflow\" in `dmesg`, and raise gc_thresh3"),

    # Damage.
    ("IP_CSUM", "its IP header's checksum was wrong", _CHECKSUM),
    ("TCP_CSUM", "its TCP checksum was wrong", _CHECKSUM),
    ("UDP_CSUM", "its tunnel's UDP checksum was wrong", _CHECKSUM),
    ("PKT_TOO_SMALL HDR_TRUNC", "it was shorter than its headers say", _CAPTURE),
    ("IPV6_BAD_EXTHDR IPV6_TOO_MANY_EXTHDRS", "its IPv6 extension headers were refused", _CAPTURE),
    ("IP_NOPROTO", "nothing here handles its IP protocol",
     "see whether this end has the tunnel and its module"),

    # Memory.
    ("NOMEM", "the kernel could not allocate memory for it", _MEMORY),
    ("PFMEMALLOC", "it arrived in emergency memory, which is kept for swapping",
     "the host is short of memory: see vm.min_free_kbytes"),
    ("PROTO_MEM", "the socket, its cgroup or the whole protocol was at its memory limit",
     "compare /proc/net/sockstat with net.ipv4.tcp_mem, and see `ss -tm`"),
    ("SOCKET_RCVBUFF", "the socket's receive buffer was full", "see the drops in `ss -tuam`"),
    ("SOCKET_BACKLOG", "too much arrived while the application held the socket's lock",
     "see TcpExtTCPBacklogDrop in `nstat`, and raise the receive buffer"),

    # TCP.
    ("NO_SOCKET", "no socket has that address and port", "see `ss -tuanp` there"),
    ("TCP_LISTEN_OVERFLOW", "the listener's queue was full, or the new socket could not be made",
     "compare Recv-Q with Send-Q in `ss -ltn`"),
    ("TCP_MINTTL", "its TTL was below the least that the socket accepts",
     "compare the number of hops with the TTL security setting of both ends"),
    ("TCP_MD5NOTFOUND TCP_AONOTFOUND", "it had no signature, and the socket wants one", _KEYS),
    ("TCP_MD5UNEXPECTED TCP_AOUNEXPECTED", "it was signed, and the socket has no key", _KEYS),
    ("TCP_MD5FAILURE TCP_AOFAILURE TCP_AOKEYNOTFOUND TCP_AUTH_HDR",
     "its signature was malformed or made with another key", _KEYS),
    ("TCP_FLAGS", "its flags make no sense in the socket's state",
     "it may belong to a connection that this end has forgotten: see `ss -tan`"),
    ("TCP_INVALID_SYN", "a SYN arrived for a connection that is still open here",
     "find the old socket with `ss -tanp`"),
    ("TCP_RESET", "it was a reset that the socket ignored, or it drew one", _REWRITTEN),
    ("TCP_CLOSE", "the socket had already closed", _HARMLESS),
    ("TCP_ABORT_ON_DATA", "it brought data to a socket that the application had closed",
     "compare the idle time-outs of both ends"),
    ("TCP_FASTOPEN", "it does not fit the Fast Open handshake under way",
     "try it with net.ipv4.tcp_fastopen=0"),
    ("TCP_INVALID_SEQUENCE TCP_INVALID_END_SEQUENCE TCP_OVERWINDOW",
     "its sequence number is outside the receive window", _REWRITTEN),
    ("TCP_INVALID_ACK_SEQUENCE TCP_ACK_UNSENT_DATA TCP_TOO_OLD_ACK",
     "it acknowledges something that this end did not send, or sent long ago", _REWRITTEN),
    ("TCP_OLD_SEQUENCE TCP_OLD_DATA TCP_OLD_ACK TCP_OFOMERGE TCP_RFC7323_PAWS_ACK",
     "it was a duplicate, or later packets had overtaken it", _HARMLESS),
    ("TCP_RFC7323_PAWS TCP_RFC7323_TW_PAWS",
     "its timestamp is older than the last one from that address and port", _TIMESTAMPS),
    ("TCP_RFC7323_TSECR", "it echoes a timestamp that this end did not send",
     "suspect a middlebox that rewrites timestamps"),
    ("TCP_ZEROWINDOW", "the receive window was closed", _READER),
    ("TCP_OFO_DROP TCP_OFO_QUEUE_PRUNE", "it was out of order, and there was no room to keep it",
     _READER),
    ("QUEUE_PURGE SOCKET_CLOSE", "it was still queued when its socket or device closed", _HARMLESS),
]
# fmt: on

#: By the kernel's name, without PREFIX.
DROPS = {name: Drop(meaning, check) for names, meaning, check in _TABLE for name in names.split()}

#: Where a kernel gives no reason, each of these stands for several that share a place in its code.
UNTOLD = {
    "SOCKET_CHECK": Drop(
        "TCP refused it for its MD5 signature, checksum or TTL, or a filter or IPsec policy did",
        "see which of TCPMD5*, InCsumErrors and TCPMinTTLDrop rises in `nstat`, "
        "and `bpftool cgroup tree`",
    ),
    "ADDRESS_CHECK": Drop(
        "routing refused its addresses, as when its source is local here or has no route back",
        "run `ip route get ADDRESS from SOURCE iif DEVICE` there, and see rp_filter",
    ),
}
