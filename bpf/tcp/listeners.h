/* Who listens, or is bound, where: whatever the filters say, as a cause may name them. */
#pragma once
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
	u32 drops; /* this and the queue's figures are those at the close */
	u32 queue_depth;
	u32 queue_limit;
	u8 v6_only;
};

struct binder {
	struct owner owner;
	struct address address;
	struct sock *sk;
	u32 inode;
};

DEFINE_MAP(listeners, HASH, 1 << 14, u32, struct listener); /* by inode */
DEFINE_MAP(listening, HASH, 1 << 14, struct endpoint, u32); /* to the inode */
DEFINE_MAP(binders, LRU_HASH, 1 << 10, struct endpoint, struct binder); /* by port alone */
/* Rises with every change to `listeners`, so that Python reads it only then. */
DEFINE_MAP(listener_changes, ARRAY, 1, u32, u64);

INLINE void note_listener_change(void)
{
	u64 *changes = map_single(listener_changes);

	if (changes)
		__sync_fetch_and_add(changes, 1);
}

INLINE void register_listener(struct sock *sk, u32 inode, const struct record *opening)
{
	const struct place *place = &opening->id.place;
	struct listener *listener = map_make(listeners, &inode, BPF_ANY);

	if (!listener) {
		COUNT(untracked);
		return;
	}
	listener->owner = opening->id.owner;
	listener->endpoint = (struct endpoint){ place->laddr, place->netns, place->lport };
	listener->opened_ns = opening->time_ns;
	listener->v6_only = is_v6_only(sk);
	map_store(listening, &listener->endpoint, &inode, BPF_NOEXIST);
	note_listener_change();
}

INLINE void retire_listener(struct sock *sk, u32 inode, u64 now, bool ever_listened)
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
	listener->closed_ns = ever_listened ? now : listener->opened_ns;
	note_listener_change();
}

/* Finds the owner of the listener that would take a request to this place, as the kernel would. */
INLINE void listener_owner(struct owner *owner, const struct place *place)
{
	struct endpoint endpoint = { place->laddr, place->netns, place->lport };
	bool ipv4 = ip_version(&place->laddr) == 4;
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

	if (listener && !(ipv4 && listener->v6_only))
		*owner = listener->owner;
}

OUT_OF_LINE void note_binder(const struct identity *id, struct sock *sk)
{
	struct endpoint port = { .netns = id->place.netns, .port = id->place.lport };
	struct binder *binder = port.port ? map_make(binders, &port, BPF_ANY) : NULL;

	if (!binder)
		return;
	binder->owner = id->owner;
	binder->address = id->place.laddr;
	binder->sk = sk;
	binder->inode = inode_of(sk);
}

OUT_OF_LINE void find_binder(struct conflict *conflict, const struct place *place, struct sock *asking)
{
	struct endpoint port = { .netns = place->netns, .port = place->lport };
	struct binder *binder = map_find(binders, &port);

	/* A closed socket's memory no longer leads to its inode. */
	if (binder && binder->sk != asking && inode_of(binder->sk) == binder->inode) {
		conflict->holder = binder->owner;
		conflict->address = binder->address;
	}
}
