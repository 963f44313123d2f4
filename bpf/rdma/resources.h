/* Memory that a process could not pin, and queue pairs that it could not make. Libraries provoke
 * such failures to find the limits, so a later success and a failing exit are recorded too. */
#pragma once
#include "calls.h"

/* The processes whose last request of a sort failed. The key's `thread` is the whole process. */
DEFINE_MAP(rdma_wanting, LRU_HASH, 1 << 10, struct call_key, u8);

INLINE struct call_key this_process(enum site site)
{
	return (struct call_key){ bpf_get_current_pid_tgid() >> 32, site };
}

INLINE bool stop_wanting(enum site site)
{
	struct call_key key = this_process(site);

	return map_find(rdma_wanting, &key) && !map_delete(rdma_wanting, &key);
}

/* Gives a record to end, or NULL. */
INLINE struct hook_record *begin_resource_record(enum site site, int status)
{
	struct hook_record *record = begin_record(site, status);

	if (!record)
		return NULL;
	record->facts = FACTS_RESOURCE;
	record->of.resource.netns = running_netns();
	describe_task(&record->of.resource.owner, running_task());
	return record;
}

/* As above, but NULL for a success unless it follows a failure. */
INLINE struct hook_record *begin_request_record(enum site site, struct ib_device *device, int error)
{
	struct call_key key = this_process(site);
	u8 wanting = true;

	if (error)
		map_store(rdma_wanting, &key, &wanting, BPF_ANY);
	else if (!stop_wanting(site))
		return NULL;

	struct hook_record *record = begin_resource_record(site, error);

	if (record)
		describe_device(record, device);
	return record;
}

INLINE void note_qp_request(struct ib_device *device, struct ib_qp_init_attr *wanted, int error)
{
	struct hook_record *record = begin_request_record(AT_qp_created, device, error);

	if (!record)
		return;
	record->of.resource.send_requests = READ(wanted->cap.max_send_wr);
	record->of.resource.receive_requests = READ(wanted->cap.max_recv_wr);
	end_record(record);
}

/* CAP_IPC_LOCK lifts it, but not from within a user namespace. */
INLINE u64 lock_limit_of(struct task_struct *task)
{
	const struct cred *credentials = READ(task->real_cred);
	struct user_namespace *users = READ(credentials->user_ns);
	struct signal_struct *process = READ(task->signal);
	u32 capabilities;

	READ_INTO(capabilities, credentials->cap_effective);
	if (capabilities >> CAP_IPC_LOCK & 1 && !READ(users->level))
		return -1;
	return READ(process->rlim[RLIMIT_MEMLOCK].rlim_cur);
}

INLINE void on_pin_return(u64 result)
{
	struct open_call call = {};
	struct ib_device *device = close_call_into(AT_memory_pinned, &call);
	int error = error_of(result);

	/* Any other error is about the address, for which a driver may have another way. */
	if (!device || (error && error != -ENOMEM && error != -EPERM))
		return;

	struct hook_record *record = begin_request_record(AT_memory_pinned, device, error);

	if (!record)
		return;

	struct mm_struct *memory = READ(running_task()->mm);

	record->of.resource.size = call.more[0];
	record->of.resource.pinned_pages = READ(memory->pinned_vm.counter);
	record->of.resource.lock_limit = lock_limit_of(running_task());
	end_record(record);
}

INLINE void on_thread_exit(int code)
{
	if (!code)
		return;

	bool wanted_memory = stop_wanting(AT_memory_pinned), wanted_qp = stop_wanting(AT_qp_created);
	struct hook_record *record =
		wanted_memory || wanted_qp ? begin_resource_record(AT_do_exit, code) : NULL;

	if (record)
		end_record(record);
}
