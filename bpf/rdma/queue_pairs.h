/* Connected queue pairs, as ib_core makes, changes and destroys them for every driver. */
#pragma once
#include "resources.h"

INLINE bool is_connected_type(u32 type)
{
	return type == IB_QPT_RC || type == IB_QPT_UC || type == IB_QPT_XRC_INI ||
	       type == IB_QPT_XRC_TGT;
}

/* Gives a record to end, or NULL. A shared queue pair has other handles beside its real one. */
INLINE struct hook_record *begin_qp_record(enum site site, struct ib_qp *qp, int status)
{
	if (!qp || !is_connected_type(READ(qp->qp_type)) || READ(qp->real_qp) != qp)
		return NULL;

	struct hook_record *record = begin_record(site, status);

	if (!record)
		return NULL;

	struct qp_facts *facts = &record->of.qp;

	record->facts = FACTS_QP;
	record->port_number = READ(qp->port);
	facts->qpn = READ(qp->qp_num);
	facts->type = READ(qp->qp_type);
	describe_device(record, READ(qp->device));
	describe_owner(&facts->owner, &qp->res);
	describe_gid(&facts->source, READ(qp->av_sgid_attr));
	return record;
}

INLINE void on_create_qp_entry(struct ib_device *device, struct ib_qp_init_attr *wanted)
{
	if (is_connected_type(READ(wanted->qp_type)))
		open_call_with(AT_qp_created, wanted, (u64)device, 0);
}

INLINE void on_create_qp_return(u64 result)
{
	struct open_call call = {};
	struct ib_qp_init_attr *wanted = close_call_into(AT_qp_created, &call);
	struct ib_device *device = (void *)call.more[0]; /* not given for the kernel's own */
	int error = error_of(result);

	if (!wanted)
		return;
	if (device)
		note_qp_request(device, wanted, error);

	struct hook_record *record = begin_qp_record(AT_qp_created, error ? NULL : (void *)result, 0);

	if (!record)
		return;
	record->of.qp.elapsed_ns = record->time_ns - call.began_ns;
	end_record(record);
}

INLINE void on_modify_qp_entry(struct ib_qp *qp, struct ib_qp_attr *change, u32 mask)
{
	if (mask & IB_QP_STATE && is_connected_type(READ(qp->qp_type)))
		open_call_with(AT_qp_modified, qp, (u64)change, mask);
}

INLINE void describe_peer(struct qp_facts *facts, struct ib_qp_attr *change)
{
	facts->has_peer = true;
	facts->remote_qpn = READ(change->dest_qp_num);
	facts->has_grh = READ(change->ah_attr.ah_flags) & IB_AH_GRH;
	facts->gid_index = READ(change->ah_attr.grh.sgid_index);
	READ_INTO(facts->rgid, change->ah_attr.grh.dgid);
	if (READ(change->ah_attr.type) == RDMA_AH_ATTR_TYPE_IB)
		facts->remote_lid = READ(change->ah_attr.ib.dlid);
}

INLINE void on_modify_qp_return(int status)
{
	struct open_call call = {};
	struct ib_qp *qp = close_call_into(AT_qp_modified, &call);
	struct ib_qp_attr *change = (void *)call.more[0];
	struct hook_record *record = begin_qp_record(AT_qp_modified, qp, status);

	if (!record)
		return;

	struct qp_facts *facts = &record->of.qp;

	facts->elapsed_ns = record->time_ns - call.began_ns;
	facts->netns = running_netns();
	facts->state = READ(change->qp_state);
	if (call.more[1] & IB_QP_PORT)
		record->port_number = READ(change->port_num);
	if (call.more[1] & IB_QP_AV)
		describe_peer(facts, change);
	end_record(record);
}

INLINE void record_qp(enum site site, struct ib_qp *qp, int status)
{
	struct hook_record *record = begin_qp_record(site, qp, status);

	if (record)
		end_record(record);
}

INLINE void on_destroy_qp(struct ib_qp *qp)
{
	count_unseen_return(AT_qp_modified); /* the thread may never change another */
	record_qp(AT_ib_destroy_qp_user, qp, 0);
}

/* The other events are part of a healthy life. */
INLINE void on_qp_event(struct ib_event *event)
{
	u32 kind = READ(event->event);

	if (kind >= IB_EVENT_QP_FATAL && kind <= IB_EVENT_QP_ACCESS_ERR)
		record_qp(AT_ib_uverbs_qp_event_handler, READ(event->element.qp), kind);
}
