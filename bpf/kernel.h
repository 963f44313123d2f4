/* The kernel's fields that every protocol reads: tasks, cgroups and namespaces. With libbpf only
 * the names matter, as it finds their offsets in the running kernel's BTF. */
#pragma once
#include "engine.h"

#ifdef ENGINE_BCC

#include <linux/cgroup.h>
#include <linux/fdtable.h>
#include <linux/nsproxy.h>
#include <linux/pid_namespace.h>
#include <linux/sched/signal.h>
#include <net/net_namespace.h>

#else

#define PF_EXITING 0x00000004
#define PF_KTHREAD 0x00200000
#define AF_INET 2
#define AF_INET6 10

enum cgroup_subsys_id { pids_cgrp_id };

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

typedef struct { int counter; } atomic_t;
typedef struct { u32 val; } kuid_t;
struct ns_common { u32 inum; };
struct pid_namespace { struct ns_common ns; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { u32 level; struct upid numbers[1]; };
struct user_namespace { int level; };
typedef struct { u64 val; } kernel_cap_t;
struct cred { kuid_t uid; kernel_cap_t cap_effective; struct user_namespace *user_ns; };
struct rlimit { unsigned long rlim_cur; unsigned long rlim_max; };
struct signal_struct { atomic_t live; void *oom_mm; struct rlimit rlim[16]; };
typedef struct { s64 counter; } atomic64_t;
struct mm_struct { atomic64_t pinned_vm; };
struct nsproxy { struct net *net_ns; };
struct sched_info { u64 run_delay; };

struct kernfs_node { u64 id; const char *name; };
struct cgroup_root { int hierarchy_id; };
struct cgroup_subsys_state { struct cgroup *cgroup; struct cgroup_subsys_state *parent; };
struct cgroup {
	struct cgroup_subsys_state self;
	struct kernfs_node *kn;
	struct cgroup_root *root;
};
struct css_set { struct cgroup_subsys_state *subsys[1]; struct cgroup *dfl_cgrp; };

struct inode { u16 i_mode; unsigned long i_ino; void *i_private; };
struct file { struct inode *f_inode; u32 f_flags; void *private_data; };
struct fdtable { u32 max_fds; struct file **fd; };
struct files_struct { struct fdtable *fdt; };

struct task_struct {
	u32 flags;
	int pid;
	int tgid;
	int exit_code;
	char comm[16];
	struct task_struct *group_leader;
	struct pid *thread_pid;
	const struct cred *real_cred;
	struct signal_struct *signal;
	struct mm_struct *mm;
	struct nsproxy *nsproxy;
	struct css_set *cgroups;
	struct files_struct *files;
	struct sched_info sched_info;
};

struct netns_core { int sysctl_somaxconn; };
struct netns_ipv4 {
	u8 sysctl_tcp_syncookies;
	int sysctl_max_syn_backlog;
	struct ipv4_devconf *devconf_all;
};
struct netns_ipv6 { struct ipv6_devconf *devconf_all; };
struct hlist_node { struct hlist_node **pprev; };
struct net {
	struct ns_common ns;
	u32 hash_mix;
	struct hlist_head *dev_index_head;
	struct netns_core core;
	struct netns_ipv4 ipv4;
	struct netns_ipv6 ipv6;
};
typedef struct { struct net *net; } possible_net_t;
struct net_device {
	char name[16];
	int ifindex;
	u32 priv_flags;
	possible_net_t nd_net;
	struct hlist_node index_hlist;
	u32 mtu;
	void *xdp_prog;
	void *rx_handler;
	void *miniq_ingress;
	void *miniq_egress;
	struct netdev_queue *_tx;
	struct in_device *ip_ptr;
	struct inet6_dev *ip6_ptr;
	const struct rtnl_link_ops *rtnl_link_ops;
};

#pragma clang attribute pop

#endif

INLINE struct task_struct *running_task(void)
{
	return (struct task_struct *)bpf_get_current_task();
}

/* The task's cgroup in the hierarchy that has the pids controller. */
INLINE struct cgroup *pids_cgroup_of(struct task_struct *task)
{
#if !defined(ENGINE_BCC) || defined(CONFIG_CGROUP_PIDS)
	struct css_set *cgroups = READ(task->cgroups);
	struct cgroup_subsys_state **controllers = cgroups->subsys;
	struct cgroup_subsys_state *pids = READ(controllers[KERNEL_ENUM(cgroup_subsys_id, pids_cgrp_id)]);

	return READ(pids->cgroup);
#else
	return NULL;
#endif
}

INLINE struct file *file_of_fd(int fd)
{
	struct files_struct *files = READ(running_task()->files);
	struct fdtable *table = READ(files->fdt);

	if ((u32)fd >= READ(table->max_fds))
		return NULL;

	struct file **open_files = READ(table->fd);

	return READ(open_files[(u32)fd]);
}

/* How long the thread has waited for a CPU in all its life, or -1 where the kernel keeps no count. */
INLINE s64 run_delay_ns(struct task_struct *task)
{
#if !defined(ENGINE_BCC) || defined(CONFIG_SCHED_INFO)
	if (FIELD_EXISTS(task->sched_info.run_delay))
		return READ(task->sched_info.run_delay);
#endif
	return -1;
}
