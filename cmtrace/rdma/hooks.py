"""Which programs of bpf/rdma.bpf.c a run attaches."""

from collections.abc import Collection
from typing import NamedTuple

from cmtrace.loader.hooks import CALL_KINDS, Hook, with_stand_in

#: In the order of preference. To find a module's function for fentry, libbpf searches every
#: module's types, which takes seconds; a kprobe's higher cost is nothing at this rate of calls.
FUNCTION_HOOKS = ("kprobe", "fentry")
_SERVICES = "req mra rej rep rtu dreq drep sidr_req sidr_rep"
_ID_CALLS = "bind_addr listen resolve_addr resolve_route connect_locked accept reject disconnect"
_ID_TRACEPOINTS = "id_destroy event_done event_handler disconnect send_req send_sidr_req"
_MAD_SENDS = "ib_send_mad send_done_resend"


class Reach(NamedTuple):
    """What the engine and the loaded modules let the programs read."""

    #: The MAD layer's tracepoints, whose arguments are private structs.
    mad_layer: bool
    #: The ids of rdma_cm, which are private too.
    ids: bool
    #: Whether rdma_cm is loaded at all.
    rdma_cm: bool


def choose(choice: str, reach: Reach, kinds: Collection[str], phases: bool) -> list[Hook]:
    """In the order of attaching: what ends something comes before what begins it."""
    of_rdma_cm, of_ib_cm = [], []
    if reach.ids:
        for name in _ID_TRACEPOINTS.split():
            of_rdma_cm += with_stand_in(f"cm_{name}")
    if choice in FUNCTION_HOOKS:
        of_rdma_cm += _rdma_cm_functions(choice, reach, phases)
        of_ib_cm += _ib_cm_functions(choice, reach, kinds)
    if reach.mad_layer:
        of_ib_cm += [Hook("tracepoint", f"ib_mad_{name}") for name in _MAD_SENDS.split()]
        of_ib_cm += with_stand_in("ib_mad_recv_done_handler")
    return [
        *(hook._replace(module="rdma_cm") for hook in of_rdma_cm),
        *(hook._replace(module="ib_cm") for hook in of_ib_cm),
    ]


def _both(choice: str, function: str, without: str | None = None) -> list[Hook]:
    return [Hook(kind, function, without) for kind in reversed(CALL_KINDS[choice])]


def _rdma_cm_functions(choice: str, reach: Reach, phases: bool) -> list[Hook]:
    _, back = CALL_KINDS[choice]
    hooks = _both(choice, "cma_ib_req_handler", "listener_mismatch") if reach.rdma_cm else []
    if reach.ids:
        hooks += [hook for call in _ID_CALLS.split() for hook in _both(choice, f"rdma_{call}")]
    if reach.ids and phases:
        hooks += [Hook(back, "rdma_create_user_id"), Hook(back, "__rdma_create_kernel_id")]
    return hooks


def _ib_cm_functions(choice: str, reach: Reach, kinds: Collection[str]) -> list[Hook]:
    entry, _ = CALL_KINDS[choice]
    hooks = [Hook(entry, "cm_send_handler", "time-outs of connections without an rdma_cm id")]
    if "call" in kinds or "state" in kinds:
        # fexit finds the result after the arguments, and this had one more before Linux 6.1.
        hooks += _both("kprobe", "ib_cm_listen", "calls of ib_cm_listen")
        for name in _SERVICES.split():
            hooks += _both(choice, f"ib_send_cm_{name}", f"calls of ib_send_cm_{name}")
        successor = _both(choice, "ib_prepare_cm_mra", "calls that prepare an MRA")
        hooks += [hook._replace(spare_for="ib_send_cm_mra") for hook in successor]
        hooks.append(Hook(entry, "cm_queue_work_unlock", "some states"))
    else:
        without = "the module behind a connection without an rdma_cm id"
        hooks += [Hook(entry, f"ib_send_cm_{name}", without) for name in ("req", "rep")]
    if not reach.mad_layer:
        hooks += [Hook(entry, "cm_recv_handler"), Hook(entry, "ib_post_send_mad")]
    elif "call" in kinds:
        hooks.append(Hook(entry, "cm_recv_handler", "the receive callback"))
    return hooks
