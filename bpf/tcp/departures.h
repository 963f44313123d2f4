/* Why an application leaves a connection: it was killed, or it gave up on a stall. To the kernel
 * either is an orderly close, which may take minutes to finish. */
#pragma once
#include "stalls.h"

#define SIGNAL_BITS 0x7f /* of an exit code */
#define KILL_SIGNAL 9
/* Just under the shortest time-out that is commonly set. */
#define LONG_WAIT_NS shorter(900000000, SETTINGS.tcp.stall_ns)
/* A connection that has lasted less than this cannot have waited, which spares most the reads. */
#define BRIEF_NS shorter(200000000, SETTINGS.tcp.stall_ns)

DEFINE_EVIDENCE(DIED, 40);       /* the last process that had the socket was killed by a signal */
DEFINE_EVIDENCE(OOM_KILLED, 41);
DEFINE_EVIDENCE(GAVE_UP, 42);    /* it ended during a stall */

struct death {
	u32 signal;
};
DEFINE_SECTION(death, 23);

/* Whether the running task is closing the socket, or shutting it down. */
INLINE bool is_departure(struct sock *sk, int old, int new)
{
	if (new == TCP_FIN_WAIT1 || new == TCP_LAST_ACK)
		return true;
	return new == TCP_CLOSE && (old == TCP_ESTABLISHED || old == TCP_CLOSE_WAIT) &&
	       !READ(sk->sk_err) && READ(sk->sk_socket);
}

INLINE u32 fatal_signal(void)
{
	return READ(running_task()->exit_code) & SIGNAL_BITS;
}

/* A process closes its descriptors as it exits. */
INLINE u64 death_evidence(void)
{
	struct task_struct *task = running_task();
	u32 signal = READ(task->flags) & PF_EXITING ? fatal_signal() : 0;

	if (!signal)
		return 0;

	struct signal_struct *process = READ(task->signal);
	bool for_memory = signal == KILL_SIGNAL && READ(process->oom_mm);

	return EVIDENCE(DIED) | (for_memory ? EVIDENCE(OOM_KILLED) : 0);
}

/* The process that died may be a worker to which the owner had passed the socket. The filters let
 * the close through if they want either. */
SUBPROGRAM int describe_death(u32 slot)
{
	struct scratch *scratch = map_find(scratches, &slot);

	if (!scratch)
		return 0;

	struct record *record = &scratch->record;
	u8 wanted = owner_wanted(&record->id.owner, record->id.tuple.netns) ? OWNER_WANTED : 0;

	running_owner(&record->id.owner);
	record->id.owner.flags |= wanted;
	ADD_SECTION(record, death)->signal = fatal_signal();
	return 0;
}

INLINE bool is_brief(const struct conn *conn)
{
	return ns_since(conn->opened_jiffies) < BRIEF_NS && conn->opened_jiffies;
}

/* A sender may leave the kernel to deliver the rest, and has given up only if it had more to write.
 * One that shuts down only its sending side still waits for what is missing. */
INLINE bool closing_gives_up(struct sock *sk, u64 hindrance)
{
	struct socket *socket = READ(sk->sk_socket);

	if (hindrance & EVIDENCE(ZERO_WINDOW))
		return READ(socket->flags) >> SOCK_NOSPACE & 1;
	return hindrance & (EVIDENCE(NO_ACK) | EVIDENCE(HOLE)) &&
	       READ(sk->sk_shutdown) == SHUTDOWN_MASK;
}

/* Whether a stall is why the socket leaves the state `old`. */
SUBPROGRAM int ends_in_stall(u64 sk_address, u32 old, u32 departing)
{
	struct sock *sk = (struct sock *)sk_address;
	struct conn *conn = find_conn(sk);
	u64 now = bpf_ktime_get_ns();

	if (!conn)
		return false;
	update_stall(&conn->stall, sk, old, now);

	u64 hindrance = conn->stall.evidence;
	int error = READ(sk->sk_err);

	if (hindrance & EVIDENCE(HALF_CLOSED))
		return is_stalled(conn, now, false);
	if (error == ETIMEDOUT && hindrance & (EVIDENCE(ZERO_WINDOW) | EVIDENCE(SHORT_TAIL))) {
		/* Unless it was being watched, all that is left of its clocks is the last delivery. */
		if (conn->stall.seen_ns == now)
			conn->stall.since_ns = READ(TCP_SOCK(sk)->delivered_mstamp) * 1000;
		return true;
	}
	if (error || now - conn->stall.since_ns < LONG_WAIT_NS)
		return false;
	/* One that had half closed earlier shows no departure. */
	return departing ? closing_gives_up(sk, hindrance) : hindrance & EVIDENCE(HOLE);
}

/* For a change of an open connection's state. If there is any, the connection ends here. */
INLINE u64 trouble_evidence(struct conn *conn, struct sock *sk, int old, int new)
{
	bool departing = is_departure(sk, old, new);
	u64 evidence = departing ? death_evidence() : 0;

	if ((departing || new == TCP_CLOSE) && !is_brief(conn) &&
	    ends_in_stall((u64)sk, old, departing))
		evidence |= EVIDENCE(GAVE_UP) | conn->stall.evidence;
	return evidence;
}
