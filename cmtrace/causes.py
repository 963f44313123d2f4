"""Every cause, once. Events, `cmtrace explain` and docs/causes.md all draw on this table."""

from typing import NamedTuple


class Cause(NamedTuple):
    name: str
    protocols: tuple[str, ...]
    #: What the application may be told.
    errnos: tuple[str, ...]
    meaning: str
    check: str


# fmt: off
_TABLE = [
    # A connection does not open.
    ("no_listener", "tcp rdma", "ECONNREFUSED",
     "nothing listens on that address and port",
     "Is the service running, and bound to this address? Run `ss -ltnp` on the server, or "
     "`rdma resource show cm_id` for RDMA."),
    ("refused", "tcp", "ECONNREFUSED ECONNRESET",
     "the request was answered with a reset, and this host has no evidence of why",
     "If the detail does not name the other end, run cmtrace on the host behind that address. If "
     "it shows nothing, a firewall or balancer on the way sent the reset."),
    ("firewall_reject", "tcp", "ECONNREFUSED EHOSTUNREACH ENETUNREACH EACCES",
     "netfilter discarded the request and answered with a reset or an ICMP error",
     "Look for a reject rule in `nft list ruleset` or `iptables-save`. Kubernetes adds one for "
     "a service with no endpoints."),
    ("firewall_drop", "tcp", "ETIMEDOUT EPERM",
     "a firewall discarded the packet",
     "The event has the namespace, the hook and the rule. Where it lists several rules, compare "
     "their counters in `nft list ruleset` or `iptables-save -c`."),
    ("conntrack_drop", "tcp", "ETIMEDOUT",
     "connection tracking or NAT dropped the packet, not a rule",
     "See insert_failed and drop in `conntrack -S`. If source NAT is short of ports, give it more "
     "ports or addresses, or reuse connections."),
    ("icmp_error", "tcp", "EHOSTUNREACH ENETUNREACH ECONNREFUSED EACCES",
     "a router or the peer answered with an ICMP error",
     "Look at the routes and firewall of the sender; `tracepath` finds it."),
    ("no_neighbor", "tcp rdma", "EHOSTUNREACH ETIMEDOUT",
     "the peer or next hop did not answer ARP or neighbour discovery",
     "Is it up, and on this link and VLAN? `ip neigh` shows it as FAILED."),
    ("no_route", "tcp rdma", "ENETUNREACH EHOSTUNREACH",
     "this host has no usable route to the address",
     "Run `ip route get ADDRESS` in the process's namespace."),
    ("ports_exhausted", "tcp rdma", "EADDRNOTAVAIL EADDRINUSE",
     "no local port was free",
     "Count sockets with `ss -s`, or RDMA's ids with `rdma resource`. Reuse connections, or widen "
     "net.ipv4.ip_local_port_range."),
    ("address_in_use", "tcp rdma", "EADDRINUSE EADDRNOTAVAIL",
     "another socket holds that address and port",
     "Find the holder with `ss -tanp`. A server that restarts needs SO_REUSEADDR to get past "
     "its old connections."),
    ("address_unavailable", "tcp rdma", "EADDRNOTAVAIL",
     "this host has no such local address",
     "Compare with `ip address` in the process's namespace. A new IPv6 address is unusable "
     "while it is tentative."),
    ("tuple_in_use", "tcp", "ETIMEDOUT",
     "the SYN met an old socket with the same addresses and ports",
     "A socket in CLOSE_WAIT is one that its owner forgot to close. Otherwise the client, or a "
     "NAT on the way, uses its ports again too soon."),
    ("not_permitted", "tcp rdma", "EACCES EPERM",
     "the kernel did not allow the call",
     "A port below 1024 needs CAP_NET_BIND_SERVICE. Otherwise look for a prohibit route, a "
     "cgroup BPF program, or an SELinux or AppArmor denial."),
    ("accept_queue_full", "tcp rdma", "ETIMEDOUT",
     "the listener's queue was full: the server does not accept fast enough",
     "Is the server stalled or short of workers? For bursts, raise its backlog and "
     "net.core.somaxconn."),
    ("syn_queue_full", "tcp", "ETIMEDOUT",
     "the listener had too many half-open connections, and SYN cookies are off",
     "Set net.ipv4.tcp_syncookies=1, and see who leaves them with `ss -tn state syn-recv`."),
    ("conntrack_full", "tcp", "ETIMEDOUT",
     "the connection tracking table was full",
     "Compare net.netfilter.nf_conntrack_count with nf_conntrack_max. Raise the limit, or "
     "shorten the time-outs."),
    ("fd_limit", "tcp", "EMFILE ENFILE",
     "the server has no file descriptor left for the connection",
     "Compare /proc/PID/fd with /proc/PID/limits. Fix the leak, or raise LimitNOFILE."),
    ("rp_filter", "tcp", "ETIMEDOUT",
     "the reverse path filter dropped the packet: the route back uses another device",
     "Run `ip route get SOURCE` on the receiver. Fix the route, or set rp_filter to 2."),
    ("auth_mismatch", "tcp", "ETIMEDOUT",
     "the TCP-MD5 or TCP-AO signature was wrong, missing or unexpected",
     "Compare the keys, and the peer address that each is set for, on both ends."),
    ("kernel_drop", "tcp", "ETIMEDOUT",
     "the kernel dropped the packet for another reason",
     "The event has the place, and the kernel's name for the reason: run `cmtrace explain NAME`."),
    ("no_reply", "tcp rdma", "ETIMEDOUT",
     "the request went out and nothing came back",
     "If the request left this host, run cmtrace where it went. If that shows nothing, the peer is "
     "down, or something on the way drops the request."),
    ("abandoned", "tcp rdma", "",
     "the application gave up, or died, before any answer came",
     "Compare its connect time-out with the round trip. If the request left this host, run "
     "cmtrace where it went."),

    # A TCP connection ends badly.
    ("peer_reset", "tcp", "ECONNRESET EPIPE",
     "the peer, or something on the way, reset the connection",
     "The detail names a peer on this host, and its cause; for one elsewhere, run cmtrace there. "
     "After a long silence, suspect the idle time-out of a NAT or balancer, and send keepalives."),
    ("unread_data", "tcp", "",
     "the application closed with data unread, so the kernel sent a reset",
     "Read to the end before closing. A server that answers early must drain the request."),
    ("linger_abort", "tcp", "",
     "the application closed with SO_LINGER set to zero, which sends a reset",
     "Health checks and proxies do so on purpose. Unsent data is lost."),
    ("never_accepted", "tcp", "",
     "the listener closed while this connection waited in its queue",
     "A restart that keeps the listening socket open avoids it. With SO_REUSEPORT, set "
     "net.ipv4.tcp_migrate_req=1."),
    ("data_after_close", "tcp", "EPIPE ECONNRESET",
     "data was sent to an end that had already closed",
     "A pool that reuses connections should drop idle ones sooner than the server does."),
    ("keepalive_timeout", "tcp", "ETIMEDOUT",
     "an idle connection's keepalive probes went unanswered",
     "The peer is gone, or a firewall or NAT forgot the connection. Probe sooner than it does."),
    ("retransmit_timeout", "tcp", "ETIMEDOUT EHOSTUNREACH",
     "data was never acknowledged",
     "The peer or the path is gone. If only large writes hang, check the path's MTU."),
    ("destroyed", "tcp", "ECONNABORTED",
     "another process destroyed the socket",
     "`ss -K` does so, as do some network agents when a backend goes away."),
    ("local_abort", "tcp", "",
     "this end cut the connection short for another reason",
     "The application disconnected the socket, or the kernel was short of memory or had too "
     "many orphans: see TcpExtTCPAbortOnMemory in `nstat`."),
    ("process_died", "tcp", "ECONNRESET EPIPE",
     "the process at one end was killed, by a signal or the OOM killer, with the connection open",
     "The detail has the process and the signal. After the OOM killer, see `dmesg`, and compare "
     "its cgroup's memory.max with its use. After a crash, see `coredumpctl`."),
    ("unanswered", "tcp", "",
     "a client wrote, and the connection ended with no answer: closed by the server, or by the "
     "client after a long wait",
     "A proxy reports a server that closes as 502, and one that hangs as 504. Read the server's "
     "log at that time, and compare the wait with the time-outs of both ends."),

    # An open TCP connection is held up.
    ("zero_window", "tcp", "ETIMEDOUT",
     "the peer's application does not read, so nothing more can be sent",
     "The network is fine. See what the reader is busy with, or waits for."),
    ("not_reading", "tcp", "",
     "this end's application does not read, so the peer can send no more",
     "The network is fine. See what the process is busy with, or waits for: /proc/PID/stack, or "
     "a profiler. A proxy stops reading when its other side does."),
    ("no_ack", "tcp", "",
     "retransmissions go unanswered, and no drop was seen on this host",
     "The peer or the path is gone, or a NAT or firewall on the way forgot the connection. Run "
     "cmtrace at the other end."),
    ("mtu_black_hole", "tcp", "ETIMEDOUT",
     "small segments pass and full-sized ones do not, and no ICMP tells the sender",
     "Find the link with `tracepath`, or `ping -M do -s 1472`. Let ICMP's 'too big' through, "
     "lower the MTU, clamp the MSS on the router, or set net.ipv4.tcp_mtu_probing=1."),
    ("packet_loss", "tcp", "",
     "so much was lost and resent that the connection was slow",
     "Look for drops and errors in `ip -s link` and `tc -s qdisc` along the path, and for a "
     "rate limit in a firewall. `mtr` shows where loss begins."),
    ("close_wait", "tcp", "",
     "the peer closed long ago, and the application has not",
     "It leaks the socket, or its handler is stuck. Each holds a descriptor, so this ends in "
     "fd_limit or ports_exhausted. No setting of the kernel's helps."),

    # RDMA alone.
    ("consumer_reject", "rdma", "ECONNREFUSED",
     "the application or kernel service at the other end refused the connection",
     "Read its log. The detail has its reason, for NVMe-oF, RDS and SRP."),
    ("listener_mismatch", "rdma", "ECONNREFUSED",
     "the port has a listener, but for another address, family or QP type",
     "Compare the address with `rdma resource show cm_id` on the server."),
    ("stale_connection", "rdma", "ECONNREFUSED",
     "the peer still has a connection with this QP number or communication id",
     "It follows a crash or a quick restart. The reject clears the old connection, so try again."),
    ("no_rdma_device", "rdma", "ENODEV",
     "the route to that address uses an interface with no RDMA device",
     "Compare `ip route get ADDRESS` with `rdma link`."),
    ("neighbor_changed", "rdma", "ETIMEDOUT",
     "the peer's MAC address changed, so the kernel gave the connection up; nothing timed out",
     "Look for a failover, or for two hosts with one address, with `ip monitor neigh`."),
    ("device_removed", "rdma", "ENODEV",
     "the RDMA device went away",
     "Look in `dmesg` for a driver reload, firmware reset or deleted link."),
    ("disconnect_timeout", "rdma", "ETIMEDOUT",
     "the peer never answered the request to disconnect",
     "The peer or the path went away first. Check the port's state on both ends."),
    ("rejected", "rdma", "ECONNREFUSED",
     "a connection manager refused for another reason",
     "Run `cmtrace explain rej NUMBER` with the event's reject reason."),
    ("bad_gid", "rdma", "ENODATA EINVAL",
     "the GID index is empty, or of the wrong family or type for the peer",
     "List the GIDs with `ibv_devinfo -v`, and choose the same family and RoCE version at both "
     "ends: NCCL_IB_GID_INDEX, UCX_IB_GID_INDEX or perftest's -x. Indexes differ between hosts."),
    ("port_down", "rdma", "ETIMEDOUT",
     "the RDMA port was down, or went down under the connection or the attempt",
     "See its state in `rdma link`, and when it changed in `dmesg`. Check the interface, the cable "
     "and the switch; InfiniBand also needs a subnet manager."),
    ("address_removed", "rdma", "ETIMEDOUT",
     "the local address, and so its GID, went away under the connection or the attempt",
     "Watch `ip monitor address`, and read the log of the DHCP client or network manager. An "
     "address that comes back may have another GID index."),
    ("local_error", "rdma", "ETIMEDOUT",
     "this host could not send the message, so the peer was never asked",
     "Look at this host: the port in `rdma link`, its address in `ip address`, and the driver's "
     "errors in `dmesg`."),
    ("transport_error", "rdma", "",
     "a kernel consumer gave the connection up after failed completions or a time-out, or its "
     "queue pair is in the error state",
     "Give the first error in its log or `dmesg` to `cmtrace explain`. Check that the peer and its "
     "port stayed up, and look for loss in `rdma statistic` at both ends."),
    ("slow_accept", "rdma", "ETIMEDOUT",
     "the request arrived, and the application has not answered it",
     "The network is fine. See whether the server is stopped, or what keeps it from its event "
     "channel: /proc/PID/stack, or a profiler."),
    ("resource_limit", "rdma", "ENOMEM EPERM",
     "memory could not be registered, or a queue pair made",
     "See 'Max locked memory' in /proc/PID/limits, and raise it: `ulimit -l`, LimitMEMLOCK, or "
     "Docker's --ulimit memlock=-1. Else compare `rdma resource` with `ibv_devinfo -v` and the "
     "cgroup's rdma.max."),
    ("login_refused", "rdma", "EIO",
     "the NVMe target refused the Fabrics Connect: an unknown NQN, or a host that is not allowed",
     "Compare the NQN with what `nvme discover` lists, and /etc/nvme/hostnqn with the subsystem's "
     "allowed_hosts on the target."),
]
# fmt: on

CAUSES = {
    name: Cause(name, tuple(protocols.split()), tuple(errnos.split()), meaning, check)
    for name, protocols, errnos, meaning, check in _TABLE
}
