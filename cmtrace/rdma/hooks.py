"""Which programs of bpf/rdma.bpf.c a run attaches."""

from collections.abc import Collection
from typing import NamedTuple

from cmtrace.loader.hooks import CALL_KINDS, Hook, with_stand_in
from cmtrace.rdma.modules import MODULES

#: In the order of preference. To find a module's function for fentry, libbpf searches every
#: module's types, which takes seconds; a kprobe's higher cost is nothing at this rate of calls.
FUNCTION_HOOKS = ("kprobe", "fentry")
_SERVICES = "req mra rej rep rtu dreq drep sidr_req sidr_rep"
_ID_CALLS = "bind_addr listen resolve_addr resolve_route connect_locked accept reject disconnect"
_ID_TRACEPOINTS = "id_destroy event_done event_handler disconnect send_req send_sidr_req"
_GID_CHANGES = ("add_modify_gid", "del_gid")
_MAD_SENDS = "ib_send_mad send_done_resend"


class Reach(NamedTuple):
    """What the engine and the loaded modules let the programs read."""

    #: The modules' private structs, which the MAD layer's tracepoints have as their arguments.
    private: bool
    #: The modules that are loaded, or built in.
    loaded: Collection[str]

    @property
    def ids(self) -> bool:
        return self.private and "rdma_cm" in self.loaded


def choose(choice: str, reach: Reach, kinds: Collection[str], phases: bool) -> list[Hook]:
    """In the order of attaching: what ends something comes before what begins it."""
    hooks: dict[str, list[Hook]] = {name: [] for name in MODULES}
    if reach.private:
        for name in _ID_TRACEPOINTS.split():
            hooks["rdma_cm"] += with_stand_in(f"cm_{name}")
    if choice in FUNCTION_HOOKS:
        hooks["rdma_cm"] += _rdma_cm_functions(choice, reach, phases)
        hooks["ib_cm"] += _ib_cm_functions(choice, reach, kinds)
        hooks |= _verbs_functions(choice, reach, phases)
        hooks |= _consumers_functions(choice) if reach.ids else {}
    if reach.private:
        hooks["ib_cm"] += [Hook("tracepoint", f"ib_mad_{name}") for name in _MAD_SENDS.split()]
        hooks["ib_cm"] += with_stand_in("ib_mad_recv_done_handler")
    loaded = (name for name in hooks if name in reach.loaded)
    return [hook._replace(module=name) for name in loaded for hook in hooks[name]]


def _both(choice: str, function: str, without: str | None = None) -> list[Hook]:
    return [Hook(kind, function, without) for kind in reversed(CALL_KINDS[choice])]


def _rdma_cm_functions(choice: str, reach: Reach, phases: bool) -> list[Hook]:
    _, back = CALL_KINDS[choice]
    hooks = _both(choice, "cma_ib_req_handler", "listener_mismatch")
    if reach.ids:
        hooks += [hook for call in _ID_CALLS.split() for hook in _both(choice, f"rdma_{call}")]
        hooks.append(Hook(back, "__rdma_create_kernel_id", "whom a kernel module connects for"))
    if reach.ids and phases:
        hooks.append(Hook(back, "rdma_create_user_id"))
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
    if not reach.private:
        hooks += [Hook(entry, "cm_recv_handler"), Hook(entry, "ib_post_send_mad")]
    elif "call" in kinds:
        hooks.append(Hook(entry, "cm_recv_handler", "the receive callback"))
    return hooks


def _verbs_functions(choice: str, reach: Reach, phases: bool) -> dict[str, list[Hook]]:
    entry, _ = CALL_KINDS[choice]
    queue_pairs, pinning = "queue pairs without the CM", "memory that cannot be registered"
    of_core = [
        Hook(entry, "ib_destroy_qp_user", queue_pairs),
        *_both(choice, "_ib_modify_qp", queue_pairs),
        *_both(choice, "ib_create_qp_user", "queue pairs that cannot be made"),
        *_both(choice, "ib_create_qp_kernel", "the time to make a module's queue pair") * phases,
        Hook(entry, "ib_dispatch_event", "ports that go down"),
    ]
    if reach.private:
        of_core += [Hook(entry, name, "addresses that go away") for name in _GID_CHANGES]
        of_core.append(
            Hook(entry, "ib_wc_status_msg", "the status of a module's failed completion")
        )
    successor = _both(choice, "__ib_umem_get_va", pinning)
    of_uverbs = [
        Hook(entry, "do_exit", "what a program without the CM lacked"),
        *_both(choice, "ib_umem_get", pinning),
        *(hook._replace(spare_for="ib_umem_get") for hook in successor),
        Hook(entry, "ib_uverbs_qp_event_handler", "errors that an adapter reports"),
    ]
    return {"ib_core": of_core, "ib_uverbs": of_uverbs}


def _consumers_functions(choice: str) -> dict[str, list[Hook]]:
    entry, back = CALL_KINDS[choice]
    nvme, logins = "why NVMe ends a connection", "NVMe's refusals after the handshake"
    nfs, mounts = "why NFS ends a connection", "whom NFS connects for"
    return {
        "nvme_rdma": [
            Hook(entry, "__rdma_create_kernel_id", "whom NVMe's workers connect for"),
            Hook(entry, "nvme_rdma_timeout", nvme),
            *_both(choice, "nvme_rdma_error_recovery_work", nvme),
            *_both(choice, "nvmf_connect_admin_queue", logins),
            *_both(choice, "nvmf_connect_io_queue", logins),
        ],
        "nvmet_rdma": [
            *_both(choice, "nvmet_fatal_error_handler", nvme),
            # fexit finds the result after the arguments, whose number has changed twice.
            *_both("kprobe", "nvmet_alloc_ctrl", logins),
        ],
        "rpcrdma": [
            *(Hook(entry, name, nfs) for name in ("xprt_rdma_timer", "xprt_force_disconnect")),
            Hook(entry, "rpcrdma_xprt_connect", mounts),
            Hook(back, "xprt_setup_rdma", mounts),
        ],
    }
