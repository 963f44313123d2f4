/* The room in the table of sockets. Listeners have their own, as each has an entry whatever the
 * filters say. A socket that found none is never taken up later: half of its story would mislead. */
#pragma once
#include "records.h"

enum room { ROOM_FOR_LISTENERS = 1 << 15 };
EXPORT(enum, room);

struct census {
	s64 entries[2];   /* of ends, and of listeners */
	u64 refused_ns;   /* when a socket last found no room */
	u64 forgotten_ns; /* when `refused` last had none either */
};
DEFINE_MAP(conn_census, ARRAY, 1, u32, struct census);
/* When each of the sockets that have no entry was refused one. */
DEFINE_MAP(refused, HASH, 1 << 15, struct sock *, u64);

/* The compiler knows that a bool is 0 or 1, and the verifier must be shown. */
INLINE s64 *entries_of(struct census *census, u64 listener)
{
	asm volatile("" : "+r"(listener));
	return &census->entries[listener & 1];
}

INLINE bool has_room(struct census *census, bool listener)
{
	return *entries_of(census, listener) <
	       (listener ? SETTINGS.tcp.max_listeners : SETTINGS.tcp.max_connections);
}

INLINE void refuse(struct census *census, struct sock *sk, bool listener)
{
	census->refused_ns = bpf_ktime_get_ns();
	if (map_store(refused, &sk, &census->refused_ns, BPF_ANY))
		census->forgotten_ns = census->refused_ns;
	if (listener)
		COUNT_FULL(LISTENERS);
	else
		COUNT_FULL(CONNECTIONS);
}

INLINE void forget_refusal(struct sock *sk)
{
	struct census *census = map_single(conn_census);

	if (census && census->refused_ns)
		map_delete(refused, &sk);
}

/* The last time at which the socket was refused, or may have been; otherwise 0. One that is known
 * to be older than the tracer cannot be among those that were forgotten at birth. */
INLINE u64 last_refused_ns(struct sock *sk, bool preexisting)
{
	struct census *census = map_single(conn_census);

	if (!census || !census->refused_ns)
		return 0;

	u64 *refused_ns = map_find(refused, &sk);

	return refused_ns ? *refused_ns : preexisting ? 0 : census->forgotten_ns;
}
