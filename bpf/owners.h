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
	u64 cgroup;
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
/* By id and by path: the bits of FILTER_CGROUP and FILTER_CONTAINER that a cgroup satisfies. A
 * service or container that restarts gets a new id at the same path. */
DEFINE_MAP(cgroup_matches, HASH, 1 << 14, u64, u32);
DEFINE_MAP(path_matches, HASH, 256, struct cgroup_path, u32);
/* Cgroups made or removed under the tracer: a short-lived one is gone before Python looks. */
DEFINE_MAP(cgroup_paths, LRU_HASH, 1024, u64, struct cgroup_path);
DEFINE_MAP(path_scratch, PERCPU_ARRAY, 1, u32, struct cgroup_path);

#define CGROUP_FILTERS (1 << FILTER_CGROUP | 1 << FILTER_CONTAINER)
#define OWNER_FILTERS (1 << FILTER_PID | 1 << FILTER_COMM | 1 << FILTER_UID | CGROUP_FILTERS)
#define MAX_PID_NAMESPACE_DEPTH 8

INLINE u32 visible_pid(struct task_struct *task)
{
	if (!SETTINGS.pid_namespace)
		return READ(task->tgid);

	struct task_struct *leader = READ(task->group_leader);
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

INLINE u64 id_of_cgroup(struct cgroup *cgroup)
{
	struct kernfs_node *node = READ(cgroup->kn);

	return READ(node->id);
}

INLINE bool comm_listed(const struct owner *owner)
{
	u32 name[4] = {};

	__builtin_memcpy(name, owner->comm, sizeof(owner->comm));
	return bytes_listed(FILTER_COMM, 0, name);
}

INLINE bool process_matches(const struct owner *owner)
{
	u32 needed = SETTINGS.filters & CGROUP_FILTERS;

	if (filtering(FILTER_PID) && !map_find(followed, &owner->pid))
		return false;
	if (filtering(FILTER_UID) && !number_listed(FILTER_UID, owner->uid))
		return false;
	if (filtering(FILTER_COMM) && !comm_listed(owner))
		return false;
	if (!needed)
		return true;

	u32 *matches = map_find(cgroup_matches, &owner->cgroup);

	return matches && (*matches & needed) == needed;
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
	if ((SETTINGS.filters & OWNER_FILTERS) == 1 << FILTER_COMM && comm_listed(owner))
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
	owner->cgroup = cgroup;
	owner->flags = OWNER_PROCESS | (process_matches(owner) ? OWNER_WANTED : 0);
	owner->pid = process_id(owner->pid);
}

INLINE void running_owner(struct owner *owner)
{
	task_owner(owner, running_task(), bpf_get_current_cgroup_id());
}

/* What has no known owner belongs to the container in whose namespace it is. */
INLINE bool ownerless_wanted(u32 netns)
{
	u32 filters = SETTINGS.filters & OWNER_FILTERS;

	return !filters || (filters == 1 << FILTER_CONTAINER && netns_listed(FILTER_CONTAINER, netns));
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
	u64 id = id_of_cgroup(cgroup);

	if (READ(root->hierarchy_id) || !path) /* only cgroup2 has hierarchy 0 */
		return;
	ZERO(*path);
	bpf_probe_read_kernel_str(path->text, sizeof(path->text), text);
	map_store(cgroup_paths, &id, path, BPF_ANY);
	if (!made) {
		map_delete(cgroup_matches, &id);
		return;
	}

	struct cgroup_subsys_state *parent = READ(cgroup->self.parent);
	u64 parent_id = id_of_cgroup(READ(parent->cgroup));
	u32 *inherited = map_find(cgroup_matches, &parent_id);
	u32 *own = map_find(path_matches, path);
	u32 matches = (inherited ? *inherited : 0) | (own ? *own : 0);

	if (matches && map_store(cgroup_matches, &id, &matches, BPF_ANY))
		COUNT_FULL(CGROUPS);
}

/* Tracepoints give a cgroup's path as the host sees it, which a tracer in a cgroup namespace cannot
 * learn from /proc. So it climbs the tree by requests, starting with NULL for its own cgroup. Each
 * leaves the name under the id 0, and answers with the parent. */
INLINE void on_cgroup_name_request(struct cgroup *given)
{
	struct css_set *own = READ(running_task()->cgroups);
	struct cgroup *cgroup = given ?: READ(own->dfl_cgrp);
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
	ON_REQUEST(cgroup_name, on_cgroup_name_request((void *)ARG(0)))                      \
	ON_REQUEST(list_netns, on_list_netns_request(ARG(0), ARG(1)))                        \
	ON_TRACEPOINT(sched_process_fork, on_fork((void *)ARG(0), (void *)ARG(1)))           \
	ON_TRACEPOINT(sched_process_exit, on_exit((void *)ARG(0)))                           \
	ON_TRACEPOINT(cgroup_mkdir, on_cgroup_change((void *)ARG(0), (void *)ARG(1), true))  \
	ON_TRACEPOINT(cgroup_rmdir, on_cgroup_change((void *)ARG(0), (void *)ARG(1), false))
