/* What a process did just after a connect of its failed: it may have reached the same port at another
 * address. The filters may hide that success, so it is noted here, and cmtrace/tcp/fallbacks.py judges.
 *
 * A round is the failures of one process on one port, up to its next success there. */
#pragma once
#include "flows.h"
#include "scratch.h"
#include "waiting.h"

#define DIALLERS 1024
/* The next attempt begins within the first of these, and succeeds within the second. */
DEFINE_CONSTANT(fallback, AT_ONCE_MS, 100);
DEFINE_CONSTANT(fallback, IN_ALL_MS, 500);
#define AT_ONCE_NS (fallback_AT_ONCE_MS * 1000000ull)
#define IN_ALL_NS (fallback_IN_ALL_MS * 1000000ull)
/* A process that has lately reached the port without first failing has several servers on it. */
#define LATELY_NS 10000000000

struct failed_attempt {
	u64 round; /* the key of the round's first failure */
	u64 began_ns;
	u64 failed_ns;
	struct address address;
	/* The rest is set in the round's first. */
	u64 retried_ns;
	u64 reached_ns;
	struct address reached;
	bool has_other_servers;
};
/* By flow; or by `conn`, if no SYN was sent. */
DEFINE_MAP(failed_attempts, LRU_HASH, 1 << 12, u64, struct failed_attempt);

/* One process's connects to one port. Another that has the same index takes its place. */
struct dialler {
	u64 pid_and_port;
	u64 round;
	u64 round_began_ns;
	u64 failed_ns;
	u64 reached_ns;
	u64 unprompted_ns; /* its last success that followed no failure */
	struct address reached;
};
DEFINE_MAP(diallers, ARRAY, DIALLERS, u32, struct dialler);

INLINE struct dialler *dialler_of(u32 pid, u16 port)
{
	u64 pid_and_port = (u64)pid << 16 | port;
	u32 index = scramble(pid_and_port) % DIALLERS;
	struct dialler *dialler = pid ? map_find(diallers, &index) : NULL;

	if (dialler && dialler->pid_and_port != pid_and_port) {
		ZERO(*dialler);
		dialler->pid_and_port = pid_and_port;
	}
	return dialler;
}

INLINE bool follows_failure(const struct dialler *dialler, u64 began_ns)
{
	return began_ns < dialler->failed_ns + AT_ONCE_NS;
}

/* Python waits for the outcome of a connect that begins so soon. */
SUBPROGRAM int note_next_attempt(u32 pid, u64 sk_address, u64 now)
{
	struct sock *sk = (struct sock *)sk_address;
	struct dialler *dialler = dialler_of(pid, __builtin_bswap16(READ(sk->__sk_common.skc_dport)));

	if (!dialler || !follows_failure(dialler, now))
		return 0;

	struct failed_attempt *first = map_find(failed_attempts, &dialler->round);

	if (first)
		first->retried_ns = now;
	return 0;
}

INLINE void note_success(struct dialler *dialler, const struct address *address, u64 began_ns, u64 now)
{
	struct failed_attempt *first = dialler->round ? map_find(failed_attempts, &dialler->round) : NULL;

	dialler->reached = *address;
	dialler->reached_ns = now;
	dialler->round = 0;
	if (!follows_failure(dialler, began_ns)) {
		dialler->unprompted_ns = now;
	} else if (first) {
		first->reached = *address;
		first->has_other_servers = dialler->unprompted_ns && now - dialler->unprompted_ns < LATELY_NS;
		asm volatile("" ::: "memory"); /* Python may be reading the entry */
		first->reached_ns = now;
	}
}

INLINE void note_failure(struct dialler *dialler, const struct address *address, u64 key, u64 began_ns,
			 u64 now, bool abandoned)
{
	struct failed_attempt *attempt = map_make(failed_attempts, &key, BPF_ANY);

	if (!attempt)
		return;
	attempt->began_ns = began_ns;
	attempt->failed_ns = now;
	attempt->address = *address;

	/* Happy Eyeballs races IPv6 and IPv4, and gives the loser up once the other has won. */
	if (abandoned && dialler->reached_ns > began_ns && now - dialler->reached_ns < AT_ONCE_NS &&
	    ip_version(address) != ip_version(&dialler->reached)) {
		attempt->round = key;
		attempt->reached = dialler->reached;
		attempt->reached_ns = dialler->reached_ns;
		return;
	}
	if (!dialler->round || !follows_failure(dialler, began_ns) ||
	    now - dialler->round_began_ns > IN_ALL_NS) {
		dialler->round = key;
		dialler->round_began_ns = now;
	}
	attempt->round = dialler->round;
	dialler->failed_ns = now;
}

enum ending { CONNECTED, CONNECT_FAILED, CONNECT_ABANDONED };

/* The scratch has the attempt's tuple. A subprogram takes five arguments at most. */
SUBPROGRAM int note_attempt(u32 slot, u64 pid_and_ending, u64 key, u64 began_ns, u64 now)
{
	struct scratch *scratch = map_find(scratches, &slot);
	u32 ending = pid_and_ending >> 32;

	if (!scratch)
		return 0;

	struct tuple *tuple = &scratch->tuple;
	struct dialler *dialler = dialler_of(pid_and_ending, tuple->rport);

	if (!dialler)
		return 0;
	if (ending == CONNECTED)
		note_success(dialler, &tuple->raddr, began_ns, now);
	else if (now - began_ns < IN_ALL_NS)
		note_failure(dialler, &tuple->raddr, key, began_ns, now, ending == CONNECT_ABANDONED);
	return 0;
}

INLINE void note_ending(struct record *record, u32 pid, enum ending ending, u64 key, u64 began_ns,
			u64 now)
{
	if (SETTINGS.tcp.fallbacks)
		note_attempt(slot_of(record), (u64)ending << 32 | pid, key, began_ns, now);
}

/* A client that the filters hide has no entry. If its server is on this kernel, the outcome comes
 * within the call, and then the running process is its owner. */
INLINE void note_hidden_ending(struct record *record, struct sock *sk, bool failed)
{
	struct connector *last = map_single(last_connect);
	u64 thread = bpf_get_current_pid_tgid();

	if (!last || last->sk != sk || last->tid != (u32)thread)
		return;

	u64 now = bpf_ktime_get_ns(), key = failed ? flow_of_attempt(own_isn(sk, ROLE_CLIENT)) : 0;

	read_common_ends(&scratch_of(record)->tuple, sk);
	note_ending(record, thread >> 32, failed ? CONNECT_FAILED : CONNECTED, key, now, now);
}
