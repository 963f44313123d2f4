"""Which programs of bpf/tcp.bpf.c a run attaches, and what each choice of --hooks cannot see."""

from collections.abc import Collection
from functools import partial

from cmtrace.loader.hooks import CALL_KINDS, Hook, with_stand_in
from cmtrace.model.options import Options
from cmtrace.tcp.causes import RULES

RELEASE = Hook("request", "release")
WALK, WATCH, LIST, COUNT = (Hook("request", name) for name in ("walk", "watch", "list", "count"))
FUNCTION_HOOKS = ("fentry", "kprobe")
KINDS_WITH_DROPS = frozenset({"connect", "reject", "close", "message", "stall"})
ALL_DROPS = "rejects, and every cause that a dropped packet shows"
_OF_RULES = [hook for rule in RULES for hook in rule.hooks]
_NAT = Hook(
    "kprobe", "__nf_conntrack_confirm", "NAT to or from another host", module="nf_conntrack"
)
MODULES = ("ipv6", *{hook.module for hook in (*_OF_RULES, _NAT) if hook.module})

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
    return [
        *(Hook(kind, function) for function in functions for kind in (back, entry)),
        *(Hook(entry, name) for name in ("security_sock_graft", "tcp_v4_err")),
        ipv6(back, "tcp_v6_connect"),
        *(ipv6(entry, f"tcp_v6_{name}") for name in ("connect", "err")),
    ]


def _optional(choice: str, wanted: Collection[Hook]) -> list[Hook]:
    tracepoints = [hook for hook in wanted if hook.kind == "tracepoint"]
    kprobes = [hook for hook in wanted if hook.kind != "tracepoint" and choice in FUNCTION_HOOKS]
    if choice != "fentry":
        return kprobes + tracepoints
    # A kprobe stays as a spare. On older kernels fentry takes at most six arguments, and a module's
    # BTF, which it needs, may be missing or closed to us.
    as_fentry = dict(zip(CALL_KINDS["kprobe"], CALL_KINDS["fentry"], strict=True))
    fentries = [hook._replace(kind=as_fentry[hook.kind]) for hook in kprobes]
    return fentries + [hook._replace(spare_for=hook.target) for hook in kprobes] + tracepoints


def of_polling(kinds: Collection[str], options: Options) -> list[Hook]:
    """A close may have a stall for its cause."""
    takers = [LIST] * options.lists_sockets + [COUNT] * (options.counts_sockets is not None)
    return [WALK, WATCH, *takers] if takers or {"stall", "close"} & set(kinds) else []


def choose(choice: str, kinds: Collection[str], phases: bool, drops: bool = True) -> list[Hook]:
    """In the order of attaching: what frees an entry comes before what makes one."""
    if not kinds:
        return []
    hooks = [RELEASE, *with_stand_in("tcp_destroy_sock")]
    if choice in CALL_KINDS:
        hooks += _call_hooks(choice, phases)
    hooks += [Hook("tracepoint", "tcp_receive_reset"), Hook("tracepoint", "tcp_retransmit_skb")]
    if "message" in kinds:
        hooks += [Hook("tracepoint", "tcp_send_reset"), Hook("tracepoint", "tcp_retransmit_synack")]
    if not KINDS_WITH_DROPS.isdisjoint(kinds):
        hooks += [Hook("tracepoint", "kfree_skb", ALL_DROPS)] * drops + _optional(choice, _OF_RULES)
    hooks += _optional(choice, [_NAT])
    return hooks + with_stand_in("inet_sock_set_state")
