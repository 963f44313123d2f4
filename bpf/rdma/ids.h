/* What rdma_cm's consumers do and are told. An rdma_cm_id is the start of an rdma_id_private. */
#pragma once
#include "calls.h"

INLINE void describe_route(struct id_facts *facts, struct rdma_route *route)
{
	struct net *net = READ(route->addr.dev_addr.net);
	struct sa_path_rec *path = READ(route->path_rec);

	facts->netns = netns_number(net);
	READ_INTO(facts->local, route->addr.src_addr);
	READ_INTO(facts->remote, route->addr.dst_addr);
	facts->ifindex = READ(route->addr.dev_addr.bound_dev_if);
	describe_gid(&facts->source, READ(route->addr.dev_addr.sgid_attr));
	if (path) {
		READ_INTO(facts->lgid, path->sgid);
		READ_INTO(facts->rgid, path->dgid);
		facts->pkey = __builtin_bswap16(READ(path->pkey));
	}
}

/* Gives a record to end, or NULL. A wildcard listener has an internal id on each device. */
INLINE struct hook_record *begin_id_record(enum site site, struct rdma_id_private *id, int status)
{
	struct hook_record *record = id && !READ(id->internal_id) ? begin_record(site, status) : NULL;

	if (!record)
		return NULL;

	struct id_facts *facts = &record->of.id;
	struct ib_device *device = READ(id->id.device);
	struct ib_cm_id *cm_id = READ(id->cm_id.ib);
	struct task_struct *task = READ(id->res.task);

	record->facts = FACTS_ID;
	record->address = (u64)id;
	record->port_number = READ(id->id.port_num);
	facts->run_delay_ns = task ? run_delay_ns(task) : -1;
	facts->qp_type = READ(id->id.qp_type);
	facts->serial = READ(id->seq_num);
	facts->state = READ(id->state);
	facts->backlog = READ(id->backlog);
	facts->qpn = READ(id->qp_num);
	facts->port_space = READ(id->id.ps);
	facts->has_port = READ(id->bind_list) != NULL;
	describe_owner(&facts->owner, &id->res);
	describe_route(facts, &id->id.route);
	describe_device(record, device);
	/* On an iWARP device the same union holds an iw_cm_id. */
	if (cm_id && device && READ(device->node_type) == RDMA_NODE_IB_CA) {
		describe_cm_id(record, cm_id);
		facts->remote_qpn =
			__builtin_bswap32(READ(((struct cm_id_private *)cm_id)->remote_qpn));
	}
	return record;
}

INLINE void record_id(enum site site, struct rdma_id_private *id, bool returned, int status)
{
	struct hook_record *record = begin_id_record(site, id, status);

	if (!record)
		return;
	record->returned = returned;
	end_record(record);
}

/* The addresses are the call's, or NULL: one that fails early never stores them in the id. */
INLINE void on_id_entry(enum site site, struct rdma_id_private *id, void *local, void *remote)
{
	if (READ(id->internal_id)) {
		hide_call(site);
		return;
	}
	open_call(site, id);

	struct hook_record *record = begin_id_record(site, id, 0);

	if (!record)
		return;
	if (local && READ(id->state) == RDMA_CM_IDLE)
		bpf_probe_read_kernel(record->of.id.local, sizeof(record->of.id.local), local);
	if (remote && !READ(id->id.route.path_rec))
		bpf_probe_read_kernel(record->of.id.remote, sizeof(record->of.id.remote), remote);
	end_record(record);
}

INLINE void on_id_return(enum site site, int status)
{
	record_id(site, close_call(site), true, status);
}

INLINE void describe_caller(struct hook_record *record)
{
	u32 pid = visible_pid(running_task());

	describe_task(&record->caller, running_task());
	record->caller_followed = filtering(FILTER_PID) && map_find(followed, &pid);
}

INLINE void on_id_created(u64 result, bool by_kernel)
{
	struct rdma_id_private *id = error_of(result) ? NULL : (void *)result;
	struct hook_record *record = begin_id_record(AT_id_created, id, 0);

	if (!record)
		return;
	if (by_kernel) {
		record->context = (u64)READ(id->id.context);
		describe_caller(record);
	}
	end_record(record);
}

INLINE void record_event(enum site site, struct rdma_id_private *id, struct rdma_cm_event *event,
			int status)
{
	struct hook_record *record = begin_id_record(site, id, status);

	if (!record)
		return;
	record->event = READ(event->event);
	end_record(record);
}

INLINE void on_event(struct rdma_id_private *id, struct rdma_cm_event *event)
{
	record_event(AT_cm_event_handler, id, event, READ(event->status));
}

INLINE void on_event_done(struct rdma_id_private *id, struct rdma_cm_event *event, int result)
{
	if (result)
		record_event(AT_cm_event_done, id, event, result);
}
