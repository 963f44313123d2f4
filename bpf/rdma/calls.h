/* Calls that take an ib_cm_id, and how any call's return finds the id again. */
#pragma once
#include "records.h"

struct call_key {
	u32 thread;
	u32 site;
};

struct open_call {
	u64 object;
	u64 hidden; /* calls of the same function within this one, whose returns come first */
	u64 more[2]; /* further arguments */
	u64 began_ns;
};

/* A kretprobe does not see the arguments. */
DEFINE_MAP(rdma_calls, LRU_HASH, 1 << 12, struct call_key, struct open_call);

INLINE struct call_key this_call(enum site site)
{
	return (struct call_key){ bpf_get_current_pid_tgid(), site };
}

/* For a thread that cannot be inside such a call. If one is open, it has returned unseen. */
INLINE void count_unseen_return(enum site site)
{
	struct call_key key = this_call(site);

	if (!map_delete(rdma_calls, &key))
		COUNT(gaps);
}

INLINE void open_call_with(enum site site, void *object, u64 second, u64 third)
{
	struct call_key key = this_call(site);
	struct open_call call = { (u64)object, 0, { second, third }, bpf_ktime_get_ns() };

	count_unseen_return(site);
	if (map_store(rdma_calls, &key, &call, BPF_ANY))
		COUNT_FULL(CALLS);
}

INLINE void open_call(enum site site, void *object)
{
	open_call_with(site, object, 0, 0);
}

INLINE void hide_call(enum site site)
{
	struct call_key key = this_call(site);
	struct open_call *outer = map_find(rdma_calls, &key);

	if (outer)
		outer->hidden++;
}

/* Gives the call's object, or NULL if its entry was hidden or not seen. */
INLINE void *close_call_into(enum site site, struct open_call *copy)
{
	struct call_key key = this_call(site);
	struct open_call *call = map_find(rdma_calls, &key);

	if (!call)
		return NULL;
	if (call->hidden) {
		call->hidden--;
		return NULL;
	}
	*copy = *call;
	map_delete(rdma_calls, &key);
	return (void *)copy->object;
}

INLINE void *close_call(enum site site)
{
	struct open_call call;

	return close_call_into(site, &call);
}

INLINE void record_cm_id(enum site site, struct ib_cm_id *cm_id, bool returned, int status)
{
	struct hook_record *record = cm_id ? begin_record(site, status) : NULL;

	if (!record)
		return;
	record->returned = returned;
	describe_device(record, READ(cm_id->device));
	describe_cm_id(record, cm_id);
	end_record(record);
}

INLINE void on_cm_entry(enum site site, struct ib_cm_id *cm_id)
{
	/* Otherwise nothing is hooked on the return, and a call left open would count as a gap. */
	if (site == AT_cma_ib_req_handler || kind_wanted(KIND_CALL) || kind_wanted(KIND_STATE))
		open_call(site, cm_id);
	record_cm_id(site, cm_id, false, 0);
}

INLINE void on_cm_return(enum site site, int status)
{
	record_cm_id(site, close_call(site), true, status);
}
