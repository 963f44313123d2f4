// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* RDMA's entry points. cmtrace/rdma/hooks.py says which of them a run attaches. */
#include "rdma/ports.h"
#include "rdma/queue_pairs.h"
#include "rdma/wire.h"

OWNER_PROGRAMS

ON_ENTRY(ib_post_send_mad, on_mad_posted(PTR(0)))
ON_ENTRY(cm_send_handler, on_send_callback(PTR(1)))
ON_ENTRY(cm_recv_handler, on_receive_callback(PTR(0), PTR(2)))
ON_ENTRY(cm_queue_work_unlock, record_cm_id(AT_cm_queue_work_unlock, PTR(0), false, 0))

#define ON_CM_CALL(function, arguments)                        \
	ON_ENTRY(function, on_cm_entry(AT_##function, PTR(0))) \
	ON_RETURN(function, arguments, on_cm_return(AT_##function, RESULT))

ON_CM_CALL(ib_cm_listen, 2)
ON_CM_CALL(ib_send_cm_req, 2)
ON_CM_CALL(ib_send_cm_mra, 4)
ON_CM_CALL(ib_prepare_cm_mra, 1)
ON_CM_CALL(ib_send_cm_rej, 6)
ON_CM_CALL(ib_send_cm_rep, 2)
ON_CM_CALL(ib_send_cm_rtu, 3)
ON_CM_CALL(ib_send_cm_dreq, 3)
ON_CM_CALL(ib_send_cm_drep, 3)
ON_CM_CALL(ib_send_cm_sidr_req, 2)
ON_CM_CALL(ib_send_cm_sidr_rep, 2)
ON_CM_CALL(cma_ib_req_handler, 2)

ON_ENTRY(ib_create_qp_user, on_create_qp_entry(PTR(0), PTR(2)))
ON_RETURN(ib_create_qp_user, 6, on_create_qp_return(RESULT_WORD))
ON_ENTRY(ib_create_qp_kernel, on_create_qp_entry(NULL, PTR(1)))
ON_RETURN(ib_create_qp_kernel, 3, on_create_qp_return(RESULT_WORD))
ON_ENTRY(_ib_modify_qp, on_modify_qp_entry(PTR(0), PTR(1), ARG(2)))
ON_RETURN(_ib_modify_qp, 4, on_modify_qp_return(RESULT))
ON_ENTRY(ib_destroy_qp_user, on_destroy_qp(PTR(0)))
ON_ENTRY(ib_uverbs_qp_event_handler, on_qp_event(PTR(0)))
ON_ENTRY(ib_dispatch_event, on_device_event(PTR(0)))

#define ON_PIN(function)                                                          \
	ON_ENTRY(function, open_call_with(AT_memory_pinned, PTR(0), ARG(2), 0)) \
	ON_RETURN(function, 4, on_pin_return(RESULT_WORD))

ON_PIN(ib_umem_get)
ON_PIN(__ib_umem_get_va)
ON_ENTRY(do_exit, on_thread_exit(ARG(0)))

#ifndef ENGINE_BCC
#include "rdma/consumers.h"
#include "rdma/stand_ins.h"

ON_TRACEPOINT(ib_mad_ib_send_mad, on_mad_sent(PTR(0)))
ON_TRACEPOINT(ib_mad_send_done_resend, on_mad_sent(PTR(0)))
ON_TRACEPOINT_WITH_STAND_IN(ib_mad_recv_done_handler, mad_received, on_mad_received(PTR(0), PTR(2)))

#define ON_ID_TRACEPOINT(name, site) \
	ON_TRACEPOINT_WITH_STAND_IN(name, site, record_id(AT_##site, PTR(0), false, 0))

ON_ID_TRACEPOINT(cm_send_req, cm_send_req)
ON_ID_TRACEPOINT(cm_send_sidr_req, cm_send_req)
ON_ID_TRACEPOINT(cm_disconnect, cm_disconnect)
ON_ID_TRACEPOINT(cm_id_destroy, cm_id_destroy)
ON_TRACEPOINT_WITH_STAND_IN(cm_event_handler, cm_event_handler, on_event(PTR(0), PTR(1)))
ON_TRACEPOINT_WITH_STAND_IN(cm_event_done, cm_event_done, on_event_done(PTR(0), PTR(1), ARG(2)))

#define ON_ID_CALL(function, arguments, local, remote)                        \
	ON_ENTRY(function, on_id_entry(AT_##function, PTR(0), local, remote)) \
	ON_RETURN(function, arguments, on_id_return(AT_##function, RESULT))

ON_RETURN(rdma_create_user_id, 4, on_id_created(RESULT_WORD, false))
ON_RETURN(__rdma_create_kernel_id, 6, on_id_created(RESULT_WORD, true))
ON_ID_CALL(rdma_bind_addr, 2, PTR(1), NULL)
ON_ID_CALL(rdma_listen, 2, NULL, NULL)
ON_ID_CALL(rdma_resolve_addr, 4, PTR(1), PTR(2))
ON_ID_CALL(rdma_resolve_route, 2, NULL, NULL)
ON_ID_CALL(rdma_connect_locked, 2, NULL, NULL)
ON_ID_CALL(rdma_accept, 2, NULL, NULL)
ON_ID_CALL(rdma_reject, 4, NULL, NULL)
ON_ID_CALL(rdma_disconnect, 1, NULL, NULL)

ON_ENTRY(del_gid, on_gid_deletion(PTR(2), ARG(3)))
ON_ENTRY(add_modify_gid, record_gid(AT_add_modify_gid, PTR(1)))

#define ON_WORK(function)                                           \
	ON_ENTRY(function, record_plainly(AT_##function, false, 0)) \
	ON_RETURN(function, 1, record_plainly(AT_##function, true, 0))
#define ON_FABRICS_CONNECT(function, arguments)                \
	ON_ENTRY(function, open_call(AT_nvmf_connect, PTR(0))) \
	ON_RETURN(function, arguments, on_fabrics_connect_return(RESULT))

ON_ENTRY(ib_wc_status_msg, record_plainly(AT_ib_wc_status_msg, false, ARG(0)))
ON_ENTRY(nvme_rdma_timeout, record_plainly(AT_nvme_rdma_timeout, false, 0))
ON_WORK(nvme_rdma_error_recovery_work)
ON_WORK(nvmet_fatal_error_handler)
ON_FABRICS_CONNECT(nvmf_connect_admin_queue, 1)
ON_FABRICS_CONNECT(nvmf_connect_io_queue, 2)
ON_ENTRY(nvmet_alloc_ctrl, open_call_with(AT_nvmet_alloc_ctrl, PTR(0), ARG(1), ARG(2)))
ON_RETURN(nvmet_alloc_ctrl, 5, on_alloc_ctrl_return(RESULT))
ON_ENTRY(__rdma_create_kernel_id, on_id_wanted(PTR(2)))
ON_RETURN(xprt_setup_rdma, 1, record_transport(AT_xprt_setup_rdma, RESULT_WORD))
ON_ENTRY(rpcrdma_xprt_connect, record_transport(AT_rpcrdma_xprt_connect, ARG(0)))
ON_ENTRY(xprt_rdma_timer, on_transport_given_up(AT_xprt_rdma_timer, PTR(0)))
ON_ENTRY(xprt_force_disconnect, on_transport_given_up(AT_xprt_force_disconnect, PTR(0)))
#endif
