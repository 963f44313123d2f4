/* Where the fate of a packet waits for the socket that sent it, if that is on this kernel.
 *
 * NAT may change both addresses and both ports, so a packet is looked up by its sequence number. */
#pragma once
#include "senders.h"

#define FATE_SECTIONS_BYTES 248
#define STRAYS_KEPT (1 << 13)

struct icmp_error {
	struct address sender; /* all zeroes if it is not known */
	u8 type;
	u8 code;
};
DEFINE_SECTION(icmp_error, 9);

/* What last befell the packets that have one sequence number. */
struct fate {
	u64 time_ns;
	u64 evidence;
	u32 drop_reason;
	u32 drops;
	struct sender sender; /* only in a stray */
	struct icmp_error icmp;
	u8 hook;
	struct peer server; /* its listener's owner, if the packet had got that far */
	struct tuple tuple; /* the packet's, as the socket would see it; its ports are 0 for none */
	u32 length;
	u8 sections[FATE_SECTIONS_BYTES]; /* those of the drop's own record */
};

struct attempt_key {
	u32 seq;
	u32 port;
};

/* What a connect keeps, to find the fate of its SYNs. */
struct attempt {
	struct attempt_key key; /* the port is 0 unless it has an entry in `awaited` */
	u32 strays_before;      /* how many strays had been made when it began */
	bool found_no_room;     /* it has had to rely on the strays */
	u8 retries_seen;        /* the kernel's count, when its tracepoint last showed a retry */
};

/* An attempt gets an entry here when a SYN of its own is dropped, or at its first retry. It keeps
 * the entry until its outcome, and no flood can push it out. */
DEFINE_MAP(awaited, HASH, 1 << 16, struct attempt_key, struct fate);
/* By sequence number, the attempt's socket, for a packet whose port NAT has changed. It is NULL if
 * two attempts share the number. */
DEFINE_MAP(awaited_sockets, HASH, 1 << 16, u32, struct sock *);
/* By sequence number, the packets whose sender is not known yet. Most come from other hosts. */
DEFINE_MAP(strays, LRU_HASH, STRAYS_KEPT, u32, struct fate);
DEFINE_MAP(strays_made, ARRAY, 1, u32, u64);

/* A socket and the thread that connected it, from which its owner can be read if it has no entry. */
struct connector {
	struct sock *sk;
	struct task_struct *thread;
	u32 tid;
};
/* The socket that last began to connect on this CPU, whatever the filters say. It had no sequence
 * number yet, but its first SYN usually meets its fate before the CPU does anything else. */
DEFINE_MAP(last_connect, PERCPU_ARRAY, 1, u32, struct connector);

INLINE void note_connector(struct sock *sk)
{
	struct connector *last = map_single(last_connect);

	if (last)
		*last = (struct connector){ sk, running_task(), bpf_get_current_pid_tgid() };
}

INLINE void connector_owner(struct owner *owner, const struct connector *connector)
{
	struct task_struct *thread = connector->thread;

	/* The thread may have exited, and its memory become another's. */
	if (thread && (u32)READ(thread->pid) == connector->tid)
		task_owner(owner, thread, cgroup_of(thread));
	else
		ZERO(*owner);
}

INLINE u32 count_strays(void)
{
	u64 *made = map_single(strays_made);

	return made ? *made : 0;
}

INLINE struct fate *find_stray(struct sock *sk, u32 seq, u64 since_ns)
{
	struct fate *stray = map_find(strays, &seq);

	if (!stray || stray->time_ns < since_ns || !sent_by(sk, &stray->sender, stray->time_ns))
		return NULL;
	return stray;
}

INLINE struct fate *find_or_make_stray(u32 seq, struct sender sender)
{
	struct fate *stray = map_find(strays, &seq);
	u64 *made = map_single(strays_made);

	if (!stray && made) {
		add_atomically(made, 1);
		stray = map_make(strays, &seq, BPF_NOEXIST);
	}
	if (stray)
		stray->sender = sender;
	return stray;
}

/* An LRU map does not say what it evicts, and may start well before it is full. */
INLINE bool strays_may_be_gone(const struct attempt *attempt)
{
	return count_strays() - attempt->strays_before > STRAYS_KEPT / 2;
}

/* Gives the attempt's own entry, which it makes if need be. NULL if there is no room. */
OUT_OF_LINE struct fate *await_evidence(struct attempt *attempt, struct sock *sk, u64 began_ns)
{
	if (attempt->key.port)
		return map_find(awaited, &attempt->key);

	struct attempt_key key = { READ(TCP_SOCK(sk)->snd_una), local_port(sk) };
	void *so_far = find_stray(sk, key.seq, began_ns) ?: map_single(blank);

	if (!so_far || map_store(awaited, &key, so_far, BPF_ANY)) {
		attempt->found_no_room = true;
		return NULL;
	}
	attempt->key = key;
	if (map_store(awaited_sockets, &key.seq, &sk, BPF_NOEXIST)) {
		struct sock **rival = map_find(awaited_sockets, &key.seq);

		if (rival)
			*rival = NULL;
	}
	return map_find(awaited, &key);
}

/* Whether a SYN of an attempt that has an entry leads there, whatever NAT has done to it. */
INLINE bool known_through_nat(const struct attempt *attempt, struct sock *sk)
{
	struct sock **known = map_find(awaited_sockets, &attempt->key.seq);

	return known && *known == sk;
}

INLINE void end_attempt(struct attempt *attempt)
{
	if (!attempt->key.port)
		return;
	map_delete(awaited, &attempt->key);
	map_delete(awaited_sockets, &attempt->key.seq);
	attempt->key.port = 0;
}
