/* Which process listens on, or has bound, each port. The filters do not apply here, as the sentence
 * about a failure may name a process that they hide. */
#pragma once
#include "room.h"
#include "sockets.h"

struct endpoint {
	struct address address;
	u32 netns;
	u32 port;
};

/* Python adds those that are older than the tracer, and removes closed ones once it has seen them. */
struct listener {
	struct owner owner;
	struct endpoint endpoint;
	u64 opened_ns;
	u64 closed_ns;
	u32 drops; /* this and the queue's figures are those at the opening, and then at the close */
	u32 queue_depth;
	u32 queue_limit;
	u8 v6_only;
	u8 signal; /* that killed its process, if that is why it closed */
	bool oom_killed;
};

struct binder {
	struct owner owner;
	struct address address;
	struct sock *sk;
	u32 inode;
};

DEFINE_MAP(listeners, HASH, ROOM_FOR_LISTENERS, u32, struct listener); /* by inode */
DEFINE_MAP(listening, HASH, ROOM_FOR_LISTENERS, struct endpoint, u32); /* to the inode */
DEFINE_MAP(binders, LRU_HASH, 1 << 10, struct endpoint, struct binder); /* by port alone */

/* Sets that Python empties, so that its work follows what happens and not how many listen. They are
 * small, as the kernel looks at every bucket to read one. */
DEFINE_MAP(changed_listeners, HASH, 1 << 10, u32, u8);  /* opened or closed */
DEFINE_MAP(busy_listeners, HASH, 1 << 12, u32, u8);     /* given a connection */
DEFINE_MAP(crowded_namespaces, HASH, 1 << 10, u32, u8); /* a queue is all but full */

struct change_counts {
	u64 all;
	u64 unlisted; /* the set was full, so Python reads all the listeners */
};
DEFINE_MAP(listener_changes, ARRAY, 1, u32, struct change_counts);

INLINE void note_listener_change(u32 inode)
{
	struct change_counts *changes = map_single(listener_changes);

	if (!changes)
		return;
	if (!map_find_or_make(changed_listeners, &inode))
		add_atomically(&changes->unlisted, 1);
	add_atomically(&changes->all, 1);
}

/* Python also looks at every queue in turn, so a full set only delays it. */
INLINE void note_arrival(struct sock *listener, u32 inode, u32 netns)
{
	map_find_or_make(busy_listeners, &inode);
	/* Each CPU may be adding a connection just now. */
	if (READ(listener->sk_ack_backlog) + SETTINGS.cpus > READ(listener->sk_max_ack_backlog))
		map_find_or_make(crowded_namespaces, &netns);
}

INLINE void register_listener(struct sock *sk, u32 inode, const struct record *opening)
{
	const struct tuple *tuple = &opening->id.tuple;
	struct listener *listener = map_make(listeners, &inode, BPF_ANY);

	if (!listener) {
		COUNT_FULL(LISTENERS);
		return;
	}
	listener->owner = opening->id.owner;
	listener->endpoint = (struct endpoint){ tuple->laddr, tuple->netns, tuple->lport };
	listener->opened_ns = opening->time_ns;
	listener->queue_limit = READ(sk->sk_max_ack_backlog);
	listener->v6_only = is_v6_only(sk);
	map_store(listening, &listener->endpoint, &inode, BPF_NOEXIST);
	note_listener_change(inode);
}

INLINE void retire_listener(struct sock *sk, u32 inode, u64 now, bool ever_listened, u8 signal,
			    bool oom_killed)
{
	struct listener *listener = map_find(listeners, &inode);

	if (!listener)
		return;

	u32 *present = map_find(listening, &listener->endpoint);

	if (present && *present == inode)
		map_delete(listening, &listener->endpoint);
	listener->drops = READ(sk->sk_drops.counter);
	listener->queue_depth = READ(sk->sk_ack_backlog);
	listener->queue_limit = READ(sk->sk_max_ack_backlog);
	listener->signal = signal;
	listener->oom_killed = oom_killed;
	listener->closed_ns = ever_listened ? now : listener->opened_ns;
	note_listener_change(inode);
}

/* Finds the listener that would take a request with this tuple, as the kernel would. */
INLINE struct listener *listener_for(const struct tuple *tuple)
{
	struct endpoint endpoint = { tuple->laddr, tuple->netns, tuple->lport };
	bool ipv4 = ip_version(&tuple->laddr) == 4;
	u32 *inode = map_find(listening, &endpoint);

	if (!inode && ipv4) {
		endpoint.address = ipv4_address(0);
		inode = map_find(listening, &endpoint);
	}
	if (!inode) {
		ZERO(endpoint.address);
		inode = map_find(listening, &endpoint);
	}

	struct listener *listener = inode ? map_find(listeners, inode) : NULL;

	return listener && !(ipv4 && listener->v6_only) ? listener : NULL;
}

INLINE void listener_owner(struct owner *owner, const struct tuple *tuple)
{
	struct listener *listener = listener_for(tuple);

	if (listener)
		*owner = listener->owner;
}

OUT_OF_LINE void note_binder(const struct identity *id, struct sock *sk)
{
	struct endpoint port = { .netns = id->tuple.netns, .port = id->tuple.lport };
	struct binder *binder = port.port ? map_make(binders, &port, BPF_ANY) : NULL;

	if (!binder)
		return;
	binder->owner = id->owner;
	binder->address = id->tuple.laddr;
	binder->sk = sk;
	binder->inode = inode_of(sk);
}

/* The socket that had bound the port which a call asked for. */
struct port_holder {
	struct owner owner;
	struct address address;
};
DEFINE_SECTION(port_holder, 8);

OUT_OF_LINE void add_port_holder(struct record *record, struct sock *asking)
{
	struct endpoint port = { .netns = record->id.tuple.netns, .port = record->id.tuple.lport };
	struct binder *binder = map_find(binders, &port);

	/* A closed socket's memory no longer leads to its inode. */
	if (binder && binder->sk != asking && inode_of(binder->sk) == binder->inode) {
		struct port_holder *holder = ADD_SECTION(record, port_holder);

		holder->owner = binder->owner;
		holder->address = binder->address;
	}
}
