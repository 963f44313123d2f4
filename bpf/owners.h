/* Who owns a connection, the filters on that, and the hooks that keep those filters current. */
#pragma once
#include "filters.h"
#include "lineages.h"

enum owner_flag {
	OWNER_PROCESS = 1 << 0,
	OWNER_KERNEL = 1 << 1,
	OWNER_WANTED = 1 << 2, /* judged while the process lived, as it may exit before its socket */
};
EXPORT(enum, owner_flag);

/* All zeroes is an owner that is not known. */
struct owner {
	u64 cgroup; /* its key; with cgroup v1, the keys of both its cgroups, ORed: cgroup_key() */
	u32 pid; /* in the tracer's pid namespace, or 0; in a recording, with its life: lineages.h */
	u32 uid;
	char comm[15];
	u8 flags;
};

struct cgroup_path {
	char text[512];
};

/* The processes that --pid covers. The value is whether their children are covered too. */
DEFINE_MAP(followed, HASH, 1 << 16, u32, u8);
/* By key and by path: the bits of CGROUP_FILTERS that a cgroup satisfies. A service that restarts
 * gets a new key at the same path. */
DEFINE_MAP(cgroup_matches, HASH, 1 << 14, u64, u32);
DEFINE_MAP(path_matches, HASH, 256, struct cgroup_path, u32);
/* Cgroups made or removed under the tracer: a short-lived one is gone before Python looks. */
DEFINE_MAP(cgroup_paths, LRU_HASH, 1024, u64, struct cgroup_path);
/* The key of each new cgroup, so that Python reads a container's name while it still has one. */
DEFINE_RING(new_cgroups);
DEFINE_MAP(path_scratch, PERCPU_ARRAY, 1, u32, struct cgroup_path);

#define CONTAINER_FILTERS (1 << FILTER_CONTAINER | 1 << FILTER_POD)
/* Only Python knows names. A new cgroup satisfies these until Python has judged it, so that none of
 * its first events is missed; Python drops those that it should not have had. */
#define NAME_FILTERS (CONTAINER_FILTERS | 1 << FILTER_UNIT)
#define CGROUP_FILTERS (1 << FILTER_CGROUP | NAME_FILTERS)
#define CHOOSING_FILTERS (1 << FILTER_PID | 1 << FILTER_COMM | 1 << FILTER_UID | CGROUP_FILTERS)
#define OWNER_FILTERS (CHOOSING_FILTERS | 1 << FILTER_EXCLUDE_COMM)
#define V2_KEY_BITS 0xffffffffull
#define MAX_PID_NAMESPACE_DEPTH 8

SUBPROGRAM u32 pid_in_namespace(u64 task)
{
	struct task_struct *leader = READ(((struct task_struct *)task)->group_leader);
	struct pid *pid = READ(leader->thread_pid);
	struct upid *numbers = pid->numbers;
	u32 depth = READ(pid->level);

	for (u32 level = 1; level < MAX_PID_NAMESPACE_DEPTH && level <= depth; level++) {
		struct upid *number = (void *)numbers + level * sizeof(struct upid);
		struct pid_namespace *namespace = READ(number->ns);

		if (READ(namespace->ns.inum) == SETTINGS.pid_namespace)
			return READ(number->nr);
	}
	return 0;
}

INLINE u32 visible_pid(struct task_struct *task)
{
	return SETTINGS.pid_namespace ? pid_in_namespace((u64)task) : (u32)READ(task->tgid);
}

INLINE u64 id_of_cgroup(struct cgroup *cgroup)
{
	struct kernfs_node *node = READ(cgroup->kn);

	return READ(node->id);
}

/* What the maps know a cgroup by. On a host with cgroup v1 a process has two that matter, so each
 * gets half of the bits: no two living cgroups of a hierarchy share the low half of their ids. */
INLINE u64 cgroup_key(u64 id, bool v1)
{
	return v1 ? id << 32 : SETTINGS.v1_hierarchy ? id & V2_KEY_BITS : id;
}

/* The test lets a kernel without the controller load this, which it does even if nothing calls it. */
SUBPROGRAM u64 v1_key_of(u64 task)
{
	return SETTINGS.v1_hierarchy ? cgroup_key(id_of_cgroup(pids_cgroup_of((void *)task)), true) : 0;
}

INLINE u32 matches_of(u64 key)
{
	u32 *matches = map_find(cgroup_matches, &key);

	return matches ? *matches : 0;
}

/* A name is given as two numbers, which is all that Linux 5.10 lets a subprogram take. */
typedef u64 __attribute__((may_alias)) name_word;
#define NAME_OF(owner) ((name_word *)(owner)->comm)[0], ((name_word *)(owner)->comm)[1]

INLINE bool name_wanted(u64 start, u64 end)
{
	u32 name[4] = { start, start >> 32, end, end << 8 >> 40 }; /* the last byte is the flags */

	if (filtering(FILTER_COMM) && !bytes_listed(FILTER_COMM, 0, name))
		return false;
	return !filtering(FILTER_EXCLUDE_COMM) || !bytes_listed(FILTER_EXCLUDE_COMM, 0, name);
}

SUBPROGRAM int kernel_matches(u64 name_start, u64 name_end)
{
	return !(SETTINGS.filters & CHOOSING_FILTERS & ~(1 << FILTER_COMM)) &&
	       name_wanted(name_start, name_end);
}

SUBPROGRAM int process_matches(u32 pid, u32 uid, u64 cgroup, u64 name_start, u64 name_end)
{
	u32 needed = SETTINGS.filters & CGROUP_FILTERS;

	if (filtering(FILTER_PID) && !map_find(followed, &pid))
		return false;
	if (filtering(FILTER_UID) && !number_listed(FILTER_UID, uid))
		return false;
	if (!name_wanted(name_start, name_end))
		return false;
	if (!needed)
		return true;

	u32 matches = matches_of(cgroup_key(cgroup, false));

	if (SETTINGS.v1_hierarchy)
		matches |= matches_of(cgroup & ~V2_KEY_BITS);
	return (matches & needed) == needed;
}

/* `name` is in the kernel's memory, or NULL where the module is not known. */
INLINE void kernel_owner(struct owner *owner, const char *name)
{
	ZERO(*owner);
	if (name)
		bpf_probe_read_kernel_str(owner->comm, sizeof(owner->comm), name);
	else
		__builtin_memcpy(owner->comm, "kernel", 6);
	owner->flags = OWNER_KERNEL;
	if (SETTINGS.filters & OWNER_FILTERS && kernel_matches(NAME_OF(owner)))
		owner->flags |= OWNER_WANTED;
}

INLINE u64 cgroup_of(struct task_struct *task)
{
	struct css_set *cgroups = READ(task->cgroups);

	return id_of_cgroup(READ(cgroups->dfl_cgrp));
}

INLINE void task_owner(struct owner *owner, struct task_struct *task, u64 cgroup)
{
	if (READ(task->flags) & PF_KTHREAD) {
		kernel_owner(owner, NULL);
		return;
	}

	/* The process's name, not the thread's. */
	struct task_struct *leader = READ(task->group_leader);
	const struct cred *credentials = READ(task->real_cred);

	READ_INTO(owner->comm, leader->comm);
	owner->pid = visible_pid(task);
	owner->uid = READ(credentials->uid.val);
	owner->cgroup = cgroup_key(cgroup, false);
	if (SETTINGS.v1_hierarchy)
		owner->cgroup |= v1_key_of((u64)task);
	owner->flags = OWNER_PROCESS | OWNER_WANTED;
	if (SETTINGS.filters & OWNER_FILTERS &&
	    !process_matches(owner->pid, owner->uid, owner->cgroup, NAME_OF(owner)))
		owner->flags = OWNER_PROCESS;
	owner->pid = process_id(owner->pid);
}

INLINE void running_owner(struct owner *owner)
{
	struct task_struct *task = running_task();

	task_owner(owner, task, HAS_PLAIN_LOADS ? cgroup_of(task) : bpf_get_current_cgroup_id());
}

/* What has no known owner belongs to the container and pod in whose namespace it is. */
INLINE bool ownerless_wanted(u32 netns)
{
	u32 filters = SETTINGS.filters & CHOOSING_FILTERS;

	return !filters || (!(filters & ~CONTAINER_FILTERS) && netns_listed(filters, netns));
}

INLINE bool owner_wanted(const struct owner *owner, u32 netns)
{
	if (!(SETTINGS.filters & OWNER_FILTERS) || owner->flags & OWNER_WANTED)
		return true;
	return !owner->flags && ownerless_wanted(netns);
}

/* Whether a socket's events are hidden even if its owner is forgotten, so that it needs no entry. */
INLINE bool owner_hides(const struct owner *owner, u32 netns)
{
	return !(owner->flags & OWNER_WANTED) && !ownerless_wanted(netns);
}

INLINE void follow_child(u32 parent_pid, u32 child_pid)
{
	u8 *with_children = map_find(followed, &parent_pid);

	if (!with_children || !*with_children)
		map_delete(followed, &child_pid); /* the number may have been used before */
	else if (map_store(followed, &child_pid, with_children, BPF_ANY))
		COUNT_FULL(PROCESSES);
}

INLINE void on_fork(struct task_struct *parent, struct task_struct *child)
{
	if (READ(child->pid) != READ(child->tgid))
		return;

	u32 parent_pid = visible_pid(parent), child_pid = visible_pid(child);

	if (filtering(FILTER_PID))
		follow_child(parent_pid, child_pid);
	if (SETTINGS.ancestors)
		begin_lineage(parent_pid, child_pid);
}

INLINE void on_exit(struct task_struct *task)
{
	struct signal_struct *threads = READ(task->signal);
	u32 pid = visible_pid(task);

	if (READ(threads->live.counter))
		return;
	if (filtering(FILTER_PID))
		map_delete(followed, &pid);
	if (SETTINGS.ancestors)
		end_lineage(pid);
}

INLINE void on_cgroup_change(struct cgroup *cgroup, const char *text, bool made)
{
	struct cgroup_root *root = READ(cgroup->root);
	struct cgroup_path *path = map_single(path_scratch);
	u32 hierarchy = READ(root->hierarchy_id); /* only cgroup2 has 0 */
	u64 id = cgroup_key(id_of_cgroup(cgroup), hierarchy);

	if ((hierarchy && hierarchy != SETTINGS.v1_hierarchy) || !path)
		return;
	ZERO(*path);
	bpf_probe_read_kernel_str(path->text, sizeof(path->text), text);
	map_store(cgroup_paths, &id, path, BPF_ANY);
	if (!made) {
		map_delete(cgroup_matches, &id);
		return;
	}

	struct cgroup_subsys_state *parent = READ(cgroup->self.parent);
	u32 inherited = matches_of(cgroup_key(id_of_cgroup(READ(parent->cgroup)), hierarchy));
	u32 *own = map_find(path_matches, path);
	u32 matches = inherited | (own ? *own : 0) | (SETTINGS.filters & NAME_FILTERS);

	if (matches && map_store(cgroup_matches, &id, &matches, BPF_ANY))
		COUNT_FULL(CGROUPS);
	bpf_ringbuf_output(MAP(new_cgroups), &id, sizeof(id), 0);
}

/* Tracepoints give a cgroup's path as the host sees it, which a tracer in a cgroup namespace cannot
 * learn from /proc. So it climbs the tree by requests, starting with NULL for its own cgroup. Each
 * leaves the name under the id 0, and answers with the parent. */
INLINE void on_cgroup_name_request(struct cgroup *given, bool v1)
{
	struct css_set *own = READ(running_task()->cgroups);
	struct cgroup *cgroup = given ?: SETTINGS.v1_hierarchy && v1 ? pids_cgroup_of(running_task()) :
								       READ(own->dfl_cgrp);
	struct cgroup_subsys_state *parent = READ(cgroup->self.parent);
	struct kernfs_node *node = READ(cgroup->kn);
	struct cgroup_path *name = map_single(path_scratch);
	u64 id = 0;

	if (!name)
		return;
	bpf_probe_read_kernel_str(name->text, sizeof(name->text), READ(node->name));
	map_store(cgroup_paths, &id, name, BPF_ANY);
	answer((u64)READ(parent->cgroup));
}

/* Each protocol's object carries these, and the loader attaches them from the first. */
#define OWNER_PROGRAMS                                                                       \
	ON_REQUEST(cgroup_name, on_cgroup_name_request((void *)ARG(0), ARG(1)))              \
	ON_REQUEST(list_netns, on_list_netns_request(ARG(0), ARG(1)))                        \
	ON_TRACEPOINT(sched_process_fork, on_fork((void *)ARG(0), (void *)ARG(1)))           \
	ON_TRACEPOINT(sched_process_exit, on_exit((void *)ARG(0)))                           \
	ON_TRACEPOINT(cgroup_mkdir, on_cgroup_change((void *)ARG(0), (void *)ARG(1), true))  \
	ON_TRACEPOINT(cgroup_rmdir, on_cgroup_change((void *)ARG(0), (void *)ARG(1), false))
