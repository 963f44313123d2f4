/* Network namespaces. One is known by its inode number, which the kernel gives to a new namespace
 * as soon as the old one has gone. Each namespace that has the number is another life of it. */
#pragma once
#include "kernel.h"
#include "session.h"

struct netns_life {
	u64 began_ns; /* when it was first seen; 0 for the first life */
	u32 secret;   /* the namespace's own random number, or 0 before it has been seen */
	u32 number;   /* how many lives came before */
	u32 filters;  /* a bit for each filter that names this life */
};

DEFINE_MAP(netns_lives, HASH, 1 << 16, u32, struct netns_life);

/* Gives the namespace's inode number, whose entry is then about this life. */
SUBPROGRAM u32 note_netns(u64 net_address)
{
	struct net *net = (void *)net_address;
	u32 inode = READ(net->ns.inum), secret = READ(net->hash_mix) ?: 1;
	struct netns_life *life = inode ? map_find_or_make(netns_lives, &inode) : NULL;

	if (!life) {
		if (inode)
			COUNT_FULL(NAMESPACES);
		return inode;
	}

	u32 earlier = life->secret;

	if (earlier == secret)
		return inode;
	life->secret = secret;
	if (earlier) {
		life->filters = 0;
		life->began_ns = bpf_ktime_get_ns();
		life->number++;
	}
	return inode;
}

INLINE u32 netns_number(struct net *net)
{
	return note_netns((u64)net);
}

/* `filters` has a bit for each, and all must list it. */
INLINE bool netns_listed(u32 filters, u32 netns)
{
	struct netns_life *life = map_find(netns_lives, &netns);

	return life && (life->filters & filters) == filters;
}

/* The namespace that the running task has open as this descriptor. */
INLINE struct net *net_of_fd(int fd)
{
	struct file *file = file_of_fd(fd);
	struct inode *inode = READ(file->f_inode);
	void *common = READ(inode->i_private);

	return CONTAINER(common, struct net, ns);
}

/* The tracer has opened a namespace, and asks that these filters, a bit for each, cover it for as
 * long as it lives. With none, it only wants to know which life this is. */
INLINE void on_list_netns_request(int fd, u32 filters)
{
	u32 netns = netns_number(net_of_fd(fd));
	struct netns_life *life = map_find(netns_lives, &netns);

	if (life)
		life->filters |= filters;
}
