/* Gives an entry to a socket whose birth was not seen. */
#pragma once
#include "conns.h"

/* Python fills it from /proc with the sockets that are older than the tracer. */
DEFINE_MAP(inode_owners, HASH, 1 << 18, u32, struct owner);

INLINE void find_preexisting_owner(struct conn *conn)
{
	u32 inode = conn->inode;
	struct owner *owner = map_find(inode_owners, &inode);

	if (owner) {
		conn->owner = *owner;
		map_delete(inode_owners, &inode);
	}
}

INLINE bool waits_for_accept(struct sock *sk)
{
	return role_of(sk) == ROLE_SERVER && !inode_of(sk) && !has_flag(sk, SOCK_DEAD);
}

/* Whether a connection that has no entry should get one, by its tuple, its past and its owner. */
OUT_OF_LINE bool adoptable(struct sock *sk, bool accepting)
{
	struct tuple tuple;

	read_tuple(&tuple, sk);
	if (!tuple_wanted(&tuple))
		return false;

	u32 inode = inode_of(sk);
	struct owner *owner = map_find(inode_owners, &inode);

	if (last_refused_ns(sk, owner))
		return false;
	if (accepting || waits_for_accept(sk)) /* its owner is still to come */
		return true;
	return owner ? !owner_hides(owner, tuple.netns) : ownerless_wanted(tuple.netns);
}

OUT_OF_LINE struct conn *new_adopted_conn(struct sock *sk, int state)
{
	bool listener = state == TCP_LISTEN;
	struct conn *conn = new_conn(sk, listener ? ROLE_SERVER : role_of(sk), listener, 0);

	if (!conn)
		return NULL;
	read_tuple(&conn->tuple, sk);
	conn->has_tuple = true;
	conn->opened = state != TCP_SYN_SENT && state != TCP_SYN_RECV;
	conn->inode = inode_of(sk);
	find_preexisting_owner(conn);
	if (waits_for_accept(sk))
		listener_owner(&conn->owner, &conn->tuple);
	return conn;
}

/* Makes an entry for a socket whose birth was not seen, unless the filters hide it. `state` is the
 * state that it is in, and `accepting` says that the running task is about to own it. */
INLINE struct conn *adopt_socket(struct sock *sk, int state, bool accepting)
{
	/* Each hidden connection comes here, so the cheapest test goes first. */
	if (state != TCP_LISTEN && (hidden_by_ports(sk) || !adoptable(sk, accepting)))
		return NULL;
	return new_adopted_conn(sk, state);
}

INLINE struct conn *adopt(struct sock *sk, int state)
{
	return adopt_socket(sk, state, false);
}

INLINE struct conn *find_listener_conn(struct sock *sk)
{
	return find_conn(sk) ?: adopt(sk, TCP_LISTEN);
}
