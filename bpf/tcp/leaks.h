/* Tells sockets that their owner has forgotten in CLOSE_WAIT from those that are there for a reason.
 * A server may be at work for a client that has half closed, and a client's pool finds that the
 * server has closed only when it next needs the connection. Neither leaves many for long. */
#pragma once
#include "walk.h"

#define SERVER_LEAK_SOCKETS 5
#define CLIENT_LEAK_SOCKETS 32
#define LONE_LEAK_STALLS 20 /* how many times --stall a server may keep a single one */

struct leak_key {
	u32 pid;
	u32 netns;
	u16 port; /* the server's */
	u16 role;
};

struct leak {
	u64 oldest_ns; /* how long that one has waited */
	u32 sockets;
};
DEFINE_SECTION(leak, 20);

/* They are counted afresh in each round, so none need be taken off as it closes. */
struct leak_counts {
	struct leak earlier, latest;
	u32 round;
};
DEFINE_MAP(leaks, LRU_HASH, 1 << 10, struct leak_key, struct leak_counts);

INLINE struct leak_key leak_key_of(const struct conn *conn)
{
	u16 port = conn->role == ROLE_SERVER ? conn->tuple.lport : conn->tuple.rport;

	return (struct leak_key){ conn->owner.pid, conn->tuple.netns, port, conn->role };
}

INLINE void count_half_closed(const struct conn *conn, u64 waited_ns, u32 round)
{
	struct leak_key key = leak_key_of(conn);
	struct leak_counts *counts = map_find_or_make(leaks, &key);

	if (!counts)
		return;
	if (counts->round != round) {
		counts->earlier = counts->round + 1 == round ? counts->latest : (struct leak){};
		ZERO(counts->latest);
		counts->round = round;
	}
	counts->latest.sockets++;
	if (counts->latest.oldest_ns < waited_ns)
		counts->latest.oldest_ns = waited_ns;
}

/* This socket and its like. A count that is `under_way` would still grow, and so is not used. */
INLINE struct leak find_leak(const struct conn *conn, u64 waited_ns, bool under_way)
{
	struct leak_key key = leak_key_of(conn);
	struct leak_counts *counts = map_find(leaks, &key);
	struct leak leak = {};

	if (counts)
		leak = under_way || counts->earlier.sockets > counts->latest.sockets ? counts->earlier :
										     counts->latest;
	if (leak.oldest_ns < waited_ns)
		leak.oldest_ns = waited_ns;
	return leak;
}

INLINE bool is_leaked(const struct conn *conn, u64 waited_ns, bool under_way)
{
	u32 sockets = find_leak(conn, waited_ns, under_way).sockets;

	if (conn->role == ROLE_CLIENT)
		return sockets >= CLIENT_LEAK_SOCKETS;
	return sockets >= SERVER_LEAK_SOCKETS ||
	       (sockets && waited_ns / LONE_LEAK_STALLS >= SETTINGS.tcp.stall_ns);
}
