/* The record of one hook's run. The programs only describe what they see: the connection manager
 * is slow enough for cmtrace/rdma to follow each connection, and to filter. */
#pragma once
#include "../owners.h"
#include "kernel.h"

/* The hook that made a record: AT_, and then the name of its tracepoint or function. */
enum site {
	AT_mad_sent,
	AT_mad_received,
	AT_cm_send_handler,
	AT_cm_recv_handler,

	AT_ib_cm_listen,
	AT_ib_send_cm_req,
	AT_ib_send_cm_mra,
	AT_ib_prepare_cm_mra,
	AT_ib_send_cm_rej,
	AT_ib_send_cm_rep,
	AT_ib_send_cm_rtu,
	AT_ib_send_cm_dreq,
	AT_ib_send_cm_drep,
	AT_ib_send_cm_sidr_req,
	AT_ib_send_cm_sidr_rep,
	AT_cm_queue_work_unlock,
	AT_cma_ib_req_handler,

	AT_id_created,
	AT_rdma_bind_addr,
	AT_rdma_listen,
	AT_rdma_resolve_addr,
	AT_rdma_resolve_route,
	AT_rdma_connect_locked,
	AT_rdma_accept,
	AT_rdma_reject,
	AT_rdma_disconnect,
	AT_cm_send_req,
	AT_cm_disconnect,
	AT_cm_event_handler,
	AT_cm_event_done,
	AT_cm_id_destroy,
};
EXPORT(enum, site);

/* What is read of an ib_cm_id. The handler is 0 if the hook saw no such id. */
struct cm_facts {
	u64 handler;
	u32 comm_id;
	u32 remote_comm_id;
	u32 state;
};

/* What is read of an rdma_cm_id. */
struct id_facts {
	struct owner owner;
	s64 run_delay_ns;
	u32 serial; /* random, so it tells apart ids that get the same address */
	u32 netns;
	u32 state;
	u32 backlog;
	u32 qpn;
	u32 remote_qpn;
	u16 port_space;
	u16 pkey;
	u8 has_port; /* an id that a listener made has none of its own */
	u8 local[24]; /* a sockaddr, as far as the end of an IPv6 address */
	u8 remote[24];
	u8 lgid[16];
	u8 rgid[16];
	char netdev[16];
};

struct hook_record {
	u64 time_ns;
	u64 number; /* the connection's `conn`, if this is its first record */
	u64 id_address;
	struct cm_facts cm;
	s32 status;
	u8 site;
	u8 returned;
	u8 enabled;
	u8 has_mad;
	u8 event;
	u8 retries;
	u8 port_number;
	char device[64];
	union {
		struct id_facts id;
		u8 mad[256];
	} of;
};
EXPORT(struct, hook_record);

DEFINE_RING(rdma_ring);

/* Written in place, as it is too big for the stack. It is made even while the trace is paused, so
 * that a connection's later events are whole. */
INLINE struct hook_record *begin_record(enum site site, int status)
{
	struct session *state = map_single(session);
	struct hook_record *record = bpf_ringbuf_reserve(MAP(rdma_ring), sizeof(*record), 0);

	if (!record) {
		COUNT(lost);
		return NULL;
	}
	ZERO(*record);
	record->time_ns = bpf_ktime_get_ns();
	record->number = next_conn_number();
	record->enabled = tracing_at(state, record->time_ns);
	record->site = site;
	record->status = status;
	return record;
}

INLINE void end_record(struct hook_record *record)
{
	bpf_ringbuf_submit(record, wake_flag(MAP(rdma_ring)));
}

INLINE void describe_device(struct hook_record *record, struct ib_device *device)
{
	if (device)
		bpf_probe_read_kernel_str(record->device, sizeof(record->device), device->name);
}

INLINE void describe_cm_id(struct hook_record *record, struct ib_cm_id *cm_id)
{
	record->cm.handler = (u64)READ(cm_id->cm_handler);
	record->cm.comm_id = __builtin_bswap32(READ(cm_id->local_id));
	record->cm.remote_comm_id = __builtin_bswap32(READ(cm_id->remote_id));
	record->cm.state = READ(cm_id->state);
}
