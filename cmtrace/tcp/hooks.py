"""Which programs of bpf/tcp.bpf.c a run attaches, and what each choice of --hooks cannot see."""

from collections.abc import Collection
from functools import partial

from cmtrace.kernel.hooks import CALL_KINDS, Hook

RELEASE = Hook("request", "release")
FUNCTION_HOOKS = ("fentry", "kprobe")
MODULES = ("ipv6", "nf_conntrack")

_NO_FUNCTIONS = "a full accept queue shows only as a count per listener"
LIMITS = {
    "syscall": "syscall tracepoints slow every system call a little (--hooks tracepoint does "
    f"not), and miss those of 32-bit programs; {_NO_FUNCTIONS}",
    "tracepoint": "without call hooks, most calls that fail at once go unseen, an accept has the "
    f"listener's owner, and {_NO_FUNCTIONS}",
}


def _call_hooks(choice: str, phases: bool) -> list[Hook]:
    entry, back = CALL_KINDS[choice]
    calls = ["socket"] * phases + ["bind", "listen", "connect", "accept4"]
    if choice == "syscall":
        return [Hook(kind, call) for call in (*calls, "accept") for kind in (back, entry)]

    functions = [f"__sys_{call}" for call in calls] + ["tcp_v4_connect", "tcp_conn_request"]
    ipv6 = partial(Hook, without="some causes over IPv6", module="ipv6")
    late_overflow = "an accept queue that fills between a SYN and its last ACK"
    last_acks = [
        Hook(entry, "tcp_v4_syn_recv_sock", late_overflow),
        Hook(entry, "tcp_v6_syn_recv_sock", late_overflow, module="ipv6"),
    ]
    full_table = "conntrack_full, which shows as firewall_drop"
    eviction = Hook(back, "early_drop", full_table, module="nf_conntrack")
    hooks = [
        *(Hook(kind, function) for function in functions for kind in (back, entry)),
        *(Hook(entry, name) for name in ("security_sock_graft", "tcp_v4_err")),
        ipv6(back, "tcp_v6_connect"),
        *(ipv6(entry, f"tcp_v6_{name}") for name in ("connect", "err")),
        *last_acks,
        eviction,
    ]
    if choice == "fentry":
        # The first two have seven arguments, and fentry on older kernels takes six. A module's
        # BTF, which fentry needs, may be missing or closed to us.
        hooks += [hook._replace(kind="kprobe", spare_for=hook.target) for hook in last_acks]
        hooks += [eviction._replace(kind="kretprobe", spare_for=eviction.target)]
    return hooks


def choose(choice: str, kinds: Collection[str], phases: bool) -> list[Hook]:
    """In the order of attaching: what frees an entry comes before what makes one."""
    hooks = [RELEASE, Hook("tracepoint", "tcp_destroy_sock")]
    if choice in CALL_KINDS:
        hooks += _call_hooks(choice, phases)
    hooks += [Hook("tracepoint", "tcp_receive_reset"), Hook("tracepoint", "tcp_retransmit_skb")]
    if "message" in kinds:
        hooks += [Hook("tracepoint", "tcp_send_reset"), Hook("tracepoint", "tcp_retransmit_synack")]
    if set(kinds) & {"connect", "reject", "close", "message"}:
        hooks += [
            Hook("tracepoint", "kfree_skb", "rejects, and every cause that a dropped packet shows"),
            Hook("tracepoint", "icmp_send", "that a firewall answered with ICMP, on the server"),
        ]
    changes = Hook("tracepoint", "inet_sock_set_state")
    return [*hooks, changes, changes._replace(stand_in="skipped_state_change")]
