/* The record of one hook's run. The programs only describe what they see: the connection manager
 * is slow enough for cmtrace/rdma to follow each connection, and to filter. */
#pragma once
#include "../owners.h"
#include "kernel.h"

/* The hook that made a record: AT_, and then the name of its tracepoint or function, or what
 * several of those show. */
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

	AT_qp_created,
	AT_qp_modified,
	AT_ib_destroy_qp_user,
	AT_ib_uverbs_qp_event_handler,
	AT_memory_pinned,
	AT_do_exit,

	AT_ib_dispatch_event,
	AT_del_gid,
	AT_add_modify_gid,

	AT_xprt_setup_rdma,
	AT_rpcrdma_xprt_connect,
	AT_nvme_queue,
	AT_xprt_rdma_timer,
	AT_xprt_force_disconnect,
	AT_ib_wc_status_msg,
	AT_nvme_rdma_timeout,
	AT_nvme_rdma_error_recovery_work,
	AT_nvmet_fatal_error_handler,
	AT_nvmf_connect,
	AT_nvmet_alloc_ctrl,
};
EXPORT(enum, site);

/* Which member of a record's union is filled in. */
enum facts { FACTS_NONE, FACTS_MAD, FACTS_ID, FACTS_QP, FACTS_RESOURCE, FACTS_GID, FACTS_LOGIN };
EXPORT(enum, facts);

/* An entry of a port's GID table. */
struct gid_facts {
	u8 known;
	u8 type;
	u16 index;
	u8 gid[16];
	char netdev[16];
};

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
	u32 ifindex;
	u16 port_space;
	u16 pkey;
	u8 qp_type;
	u8 has_port; /* an id that a listener made has none of its own */
	u8 local[24]; /* a sockaddr, as far as the end of an IPv6 address */
	u8 remote[24];
	u8 lgid[16];
	u8 rgid[16];
	struct gid_facts source;
};

/* What is read of a queue pair, and of the change that was asked of it. */
struct qp_facts {
	struct owner owner;
	u64 elapsed_ns;
	u32 netns;
	u32 qpn;
	u32 remote_qpn;
	u16 remote_lid;
	u8 type;
	u8 state;
	u8 has_peer;
	u8 has_grh; /* within an InfiniBand subnet, a peer needs only a LID and no GID */
	u8 gid_index;
	u8 rgid[16];
	struct gid_facts source;
};

/* What a process asked for, and what it may have. */
struct resource_facts {
	struct owner owner;
	u64 size;
	u64 pinned_pages;
	u64 lock_limit; /* all ones if none applies */
	u32 netns;
	u32 send_requests;
	u32 receive_requests;
};

/* A refusal of NVMe's Fabrics Connect. */
struct login_facts {
	u32 serial; /* on a target, that of the queue's id */
	char nqn[224];
};

struct hook_record {
	u64 time_ns;
	u64 number;  /* the connection's `conn`, if this is its first record */
	u64 address; /* of the id, if the hook saw one */
	u64 context; /* of the object for which a kernel consumer makes its ids */
	struct owner caller; /* the process in which a kernel consumer is running */
	struct cm_facts cm;
	s32 status;
	u32 thread;
	u8 site;
	u8 facts;
	u8 returned;
	u8 enabled;
	u8 caller_followed; /* by --pid */
	u8 event;
	u8 retries;
	u8 port_number;
	char device[64];
	union {
		struct id_facts id;
		struct qp_facts qp;
		struct resource_facts resource;
		struct gid_facts gid;
		struct login_facts login;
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
	record->thread = bpf_get_current_pid_tgid();
	record->site = site;
	record->status = status;
	return record;
}

INLINE void end_record(struct hook_record *record)
{
	bpf_ringbuf_submit(record, wake_flag(MAP(rdma_ring)));
}

INLINE void record_plainly(enum site site, bool returned, int status)
{
	struct hook_record *record = begin_record(site, status);

	if (!record)
		return;
	record->returned = returned;
	end_record(record);
}

/* A function that gives a pointer fails by giving a negative errno in its place. */
INLINE int error_of(u64 result)
{
	u64 number = READ(result); /* under fexit, the verifier allows no arithmetic on the original */

	return number >= (u64)-MAX_ERRNO ? (int)number : 0;
}

INLINE void describe_task(struct owner *to, struct task_struct *task)
{
	struct owner owner = {}; /* on the stack, as Linux 6.1 takes no map key from a ring */

	task_owner(&owner, task, cgroup_of(task));
	*to = owner;
}

INLINE void describe_owner(struct owner *to, struct rdma_restrack_entry *resource)
{
	struct task_struct *task = READ(resource->task);
	struct owner owner;

	if (task) {
		describe_task(to, task);
		return;
	}
	kernel_owner(&owner, READ(resource->kern_name));
	*to = owner;
}

/* 0 for a process that is exiting. */
INLINE u32 running_netns(void)
{
	struct nsproxy *namespaces = READ(running_task()->nsproxy);

	return netns_number(READ(namespaces->net_ns));
}

INLINE void describe_gid(struct gid_facts *facts, const struct ib_gid_attr *entry)
{
	if (!entry)
		return;

	struct net_device___named *netdev = READ(entry->ndev);

	facts->known = true;
	facts->type = READ(entry->gid_type);
	facts->index = READ(entry->index);
	READ_INTO(facts->gid, entry->gid);
	if (netdev)
		READ_INTO(facts->netdev, netdev->name);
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
