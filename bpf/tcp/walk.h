/* Walks the kernel's hash table of TCP connections, a piece for each request of the tracer's.
 *
 * No hook sees a window that stays shut, so sockets must be polled. sock_diag and the kernel's
 * iterator each go through this whole table for one namespace. This serves them all in one pass.
 * It takes no lock, so a socket that opens or closes meanwhile may be missed. */
#pragma once
#include "adoption.h"

#define BUCKETS_AT_ONCE 64
/* Without subprograms the verifier goes through the whole of each step. */
#define WALK_STEPS (HAS_SUBPROGRAMS ? 1024 : 16)
#define TAKEN_AT_ONCE (HAS_SUBPROGRAMS ? 256 : 1)
#define MOST_FOUND 1024
/* From one reading of buckets. A socket that is freed under the walk may lead it round in a circle. */
#define MOST_LINKS (1 << 18)

/* Mapped into the tracer's memory. */
struct walk {
	u64 table;   /* its address, by which Python tells the namespaces that share one */
	u32 buckets;
	u32 bucket;  /* the next to read */
	u32 chains;  /* how many are yet to be followed; Python pauses only when none is */
	u32 found;   /* how many sockets wait for another request to take them */
	u32 all;     /* whether it finds every socket, or those that may be held up or waiting */
	u32 round;   /* Python raises it as it starts each search for stalls */
	u32 no_ack_jiffies; /* when one was last seen to resend in vain */
	u32 steps_left;
	u32 links_left;
	u64 heads[BUCKETS_AT_ONCE];
	u64 links[BUCKETS_AT_ONCE * 2];
	struct sock *sockets[MOST_FOUND];
};
DEFINE_MAP(walk_state, ARRAY, 1, u32, struct walk);

/* Whether some socket is on its way to a stall that a drop could explain. */
INLINE bool any_resends_in_vain(void)
{
	struct walk *walk = map_single(walk_state);

	return walk && walk->no_ack_jiffies && ns_since(walk->no_ack_jiffies) < SETTINGS.tcp.stall_ns;
}

/* A chain ends with an odd number in place of a pointer. */
INLINE bool is_link(u64 word)
{
	return ~word & 1;
}

INLINE bool is_past_handshake(int state)
{
	return state == TCP_ESTABLISHED || state == TCP_CLOSE_WAIT || fin_queued(state);
}

INLINE bool awaits_first_answer(struct sock *sk)
{
	return !READ(TCP_SOCK(sk)->data_segs_in) && READ(TCP_SOCK(sk)->data_segs_out) &&
	       role_of(sk) == ROLE_CLIENT;
}

/* Most sockets are idle, and show that in three words. */
INLINE bool needs_a_look(struct sock *sk)
{
	int state = state_of(sk);

	return is_past_handshake(state) &&
	       (state == TCP_CLOSE_WAIT || READ(sk->sk_wmem_queued) ||
		READ(sk->sk_backlog.rmem_alloc.counter) || awaits_first_answer(sk));
}

INLINE void read_buckets(struct walk *walk)
{
	u64 chains = 0;

	READ_INTO(walk->heads, ((u64 *)walk->table)[walk->bucket]);
	walk->bucket += BUCKETS_AT_ONCE;
#pragma unroll
	for (int i = 0; i < BUCKETS_AT_ONCE; i++) {
		walk->links[chains] = walk->heads[i];
		chains += ~walk->heads[i] & 1;
	}
	walk->chains = chains;
	walk->links_left = MOST_LINKS;
}

/* Gives whether there is more to do. It starts on no buckets that it is unlikely to finish. */
SUBPROGRAM int take_walk_step(void)
{
	struct walk *walk = map_single(walk_state);

	if (!walk)
		return false;
	walk->steps_left--;
	if (!walk->chains) {
		if (walk->bucket >= walk->buckets || walk->steps_left < WALK_STEPS / 8)
			return false;
		read_buckets(walk);
		return true;
	}

	u64 *link = &walk->links[(walk->chains - 1) % BUCKETS_AT_ONCE];
	struct sock *sk = (void *)CONTAINER(*link, struct sock_common, skc_node);

	*link = READ(*(u64 *)*link);
	if (!*link || !is_link(*link))
		walk->chains--;
	if (!--walk->links_left)
		walk->chains = 0;
	if (walk->all || needs_a_look(sk))
		walk->sockets[walk->found++ % MOST_FOUND] = sk;
	return true;
}

/* The tracer holds the namespace open, which keeps its table from being freed. */
INLINE void on_walk_request(int netns_fd)
{
	struct inet_hashinfo *tables = socket_tables_of(net_of_fd(netns_fd));
	struct walk *walk = map_single(walk_state);

	if (!walk)
		return;
	walk->table = (u64)READ(tables->ehash);
	walk->buckets = READ(tables->ehash_mask) + 1;
	walk->steps_left = WALK_STEPS;
#pragma nounroll
	for (int step = 0; step < WALK_STEPS && take_walk_step(); step++)
		;
}

/* A socket that was found may have been freed since. */
INLINE bool is_in_table(struct sock *sk, int state)
{
	u16 family = READ(sk->__sk_common.skc_family);

	if ((family != AF_INET && family != AF_INET6) || !READ(sk->__sk_common.skc_node.pprev))
		return false;
	if (state == TCP_TIME_WAIT || state == TCP_NEW_SYN_RECV)
		return true;
	return state != TCP_CLOSE && state != TCP_LISTEN && READ(sk->sk_protocol) == IPPROTO_TCP;
}

/* For an entry point: runs the statement for some of the sockets that were found, as `sk`. */
#define FOR_FOUND_SOCKETS(...)                                              \
	({                                                                  \
		struct walk *walk_ = map_single(walk_state);                \
		_Pragma("nounroll")                                         \
		for (int n_ = 0; n_ < TAKEN_AT_ONCE && walk_; n_++) {       \
			u32 found_ = *(volatile u32 *)&walk_->found;        \
			if (!found_)                                        \
				break;                                      \
			walk_->found = --found_;                            \
			u64 sk = (u64)walk_->sockets[found_ % MOST_FOUND];  \
			__VA_ARGS__;                                        \
		}                                                           \
	})

ON_REQUEST(walk, on_walk_request(ARG(0)))
