"""Which programs of bpf/rdma.bpf.c a run attaches."""

from collections.abc import Collection
from typing import NamedTuple

from cmtrace.kernel.hooks import CALL_KINDS, Hook

#: In the order of preference. To find a module's function for fentry, libbpf searches every
#: module's types, which takes seconds; a kprobe's higher cost is nothing at this rate of calls.
FUNCTION_HOOKS = ("kprobe", "fentry")
_SERVICES = "req mra rej rep rtu dreq drep sidr_req sidr_rep"
_ID_CALLS = "bind_addr listen resolve_addr resolve_route connect_locked accept reject disconnect"
_ID_TRACEPOINTS = "id_destroy event_done event_handler disconnect send_req send_sidr_req"
_MAD_TRACEPOINTS = "ib_send_mad send_done_resend recv_done_handler"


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
    hooks = []
    if reach.ids:
        hooks += [Hook("tracepoint", f"cm_{name}") for name in _ID_TRACEPOINTS.split()]
    if choice in FUNCTION_HOOKS:
        hooks += _function_hooks(choice, reach, kinds, phases)
    if reach.mad_layer:
        hooks += [Hook("tracepoint", f"ib_mad_{name}") for name in _MAD_TRACEPOINTS.split()]
    return hooks


def _function_hooks(choice: str, reach: Reach, kinds: Collection[str], phases: bool) -> list[Hook]:
    entry, back = CALL_KINDS[choice]

    def both(function: str, without: str | None = None) -> list[Hook]:
        return [Hook(back, function, without), Hook(entry, function, without)]

    hooks = [Hook(entry, "cm_send_handler", "time-outs of connections without an rdma_cm id")]
    if reach.rdma_cm:
        hooks += both("cma_ib_req_handler", "listener_mismatch")
    if reach.ids:
        hooks += [hook for call in _ID_CALLS.split() for hook in both(f"rdma_{call}")]
    if reach.ids and phases:
        hooks += [Hook(back, "rdma_create_user_id"), Hook(back, "__rdma_create_kernel_id")]

    if "call" in kinds or "state" in kinds:
        for function in ("ib_cm_listen", *(f"ib_send_cm_{name}" for name in _SERVICES.split())):
            hooks += both(function, f"calls of {function}")
        hooks.append(Hook(entry, "cm_queue_work_unlock", "some states"))
    else:
        without = "the module behind a connection without an rdma_cm id"
        hooks += [Hook(entry, f"ib_send_cm_{name}", without) for name in ("req", "rep")]
    if not reach.mad_layer:
        hooks += [Hook(entry, "cm_recv_handler"), Hook(entry, "ib_post_send_mad")]
    elif "call" in kinds:
        hooks.append(Hook(entry, "cm_recv_handler", "the receive callback"))
    return hooks
