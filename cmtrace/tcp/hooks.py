"""Which programs of bpf/tcp.bpf.c a run attaches, and what each choice of --hooks cannot see."""

from collections.abc import Collection

from cmtrace.kernel.hooks import CALL_KINDS, Hook

RELEASE = Hook("request", "release")
FUNCTION_HOOKS = ("fentry", "kprobe")

_NO_FUNCTIONS = "a full accept queue shows only as a count per listener"
LIMITS = {
    "syscall": "syscall tracepoints slow every system call on this host a little, which "
    f"--hooks tracepoint avoids; {_NO_FUNCTIONS}",
    "tracepoint": "without call hooks, most calls that fail at once go unseen, an accept has the "
    f"listener's owner, and {_NO_FUNCTIONS}",
}


def _call_hooks(choice: str, phases: bool) -> list[Hook]:
    entry, back = CALL_KINDS[choice]
    calls = ["socket"] * phases + ["bind", "listen", "connect", "accept4"]
    if choice == "syscall":
        return [Hook(kind, call) for call in (*calls, "accept") for kind in (back, entry)]

    functions = [f"__sys_{call}" for call in calls] + ["tcp_v4_connect", "tcp_conn_request"]
    ipv6 = "some causes over IPv6"
    late_overflow = "an accept queue that fills between a SYN and its last ACK"
    last_acks = [Hook(entry, f"tcp_v{version}_syn_recv_sock", late_overflow) for version in (4, 6)]
    return [
        *(Hook(kind, function) for function in functions for kind in (back, entry)),
        *(Hook(entry, name) for name in ("security_sock_graft", "tcp_v4_err")),
        Hook(back, "tcp_v6_connect", ipv6),
        *(Hook(entry, f"tcp_v6_{name}", ipv6) for name in ("connect", "err")),
        *last_acks,
        # These have seven arguments, and fentry on older kernels takes six.
        *(hook._replace(kind="kprobe", spare=True) for hook in last_acks if choice == "fentry"),
        Hook(back, "early_drop", "conntrack_full, if nf_conntrack is loaded later"),
    ]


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
