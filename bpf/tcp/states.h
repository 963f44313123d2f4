/* The state machine: births, a connect's outcome, accepts and closes. */
#pragma once
#include "endings.h"

/* The change that was last handled on this CPU: the socket's address plus its new state. */
DEFINE_MAP(last_change, PERCPU_ARRAY, 1, u32, u64);

/* SYN_SENT and LISTEN are set in the caller's own context: the only changes where `current` tells. */
INLINE void own_by_caller(struct conn *conn, struct sock *sk)
{
	struct sock *first = joined_subflow(sk);

	if (!first) {
		task_owner(&conn->owner, running_task());
		return;
	}

	/* MPTCP's path manager opens further subflows for the application. */
	struct conn *sibling = find_conn(first) ?: adopt(first, state_of(first));

	if (sibling)
		conn->owner = sibling->owner;
}

INLINE void begin_connect(struct sock *sk, u64 now)
{
	struct conn *conn = in_wanted_netns(sk) ? new_conn(sk, ROLE_CLIENT, now) : NULL;

	if (!conn)
		return;
	conn->state = TCP_SYN_SENT;
	own_by_caller(conn, sk);
}

INLINE void begin_listen(struct record *record, struct sock *sk, u64 now)
{
	struct conn *conn = new_conn(sk, ROLE_SERVER, now);

	forget_setup(sk);
	if (!conn)
		return;
	conn->state = TCP_LISTEN;
	task_owner(&conn->owner, running_task());
	read_place(&conn->place, sk);
	conn->place.lport = READ(sk->__sk_common.skc_num); /* inet_sport may be an earlier life's */
	conn->placed = true;
	conn->opened_ns = now;
	conn->inode = inode_of(sk);

	start_record(record, conn, KIND_LISTEN, now);
	record->facts.attempt.queue_limit = READ(sk->sk_max_ack_backlog);
	if (conn->place.lport)
		register_listener(sk, conn->inode, record);
	if (!hold(record, conn, sk))
		COUNT(untracked);
	note_listener_change();
}

INLINE void begin_child(struct sock *sk, u64 now)
{
	struct sock *listener = listener_of_clone(sk);
	struct conn *parent = listener ? find_listener_conn(listener) : NULL;

	if (parent)
		release(parent, listener, 0, 0);
	if (!in_wanted_netns(listener ?: sk))
		return;

	struct conn *conn = new_conn(sk, ROLE_SERVER, now);

	if (!conn)
		return;
	conn->state = TCP_SYN_RECV;
	if (parent) {
		if (!parent->owner.flags)
			find_older_owner(parent); /* adopted before Python had read /proc */
		conn->owner = parent->owner;
	}
}

INLINE void end_listen(struct record *record, struct conn *conn, struct sock *sk, u64 now)
{
	bool listened = has_flag(sk, KERNEL_ENUM(sock_flags, SOCK_RCU_FREE));

	retire_listener(sk, conn->inode, now, listened);
	if (!listened)
		return;
	emit_state(record, conn, TCP_LISTEN, TCP_CLOSE, now, since(conn->changed_ns, now));
	start_record(record, conn, KIND_CLOSE, now);
	record->elapsed_ns = since(conn->opened_ns, now);
	record->id.verdict.signs = SIGN_LISTENER | SIGN_CLOSED_LOCALLY;
	emit(record);
}

/* The kernel gave up before sending a SYN, and has not chosen the errno yet. */
INLINE void note_unsent_connect(struct record *record, struct sock *sk)
{
	u32 range = local_port_range(net_of(sk));

	record->elapsed_ns = 0;
	record->id.verdict.signs |= SIGN_AT_ONCE | SIGN_PORT_SOUGHT;
	if (!record->id.place.lport)
		record->id.verdict.signs |= SIGN_NO_PORT;
	record->facts.conflict.lowest_port = range;
	record->facts.conflict.highest_port = range >> 16;
}

INLINE void report_connect(struct record *record, struct conn *conn, struct sock *sk, bool failed,
			   u64 now)
{
	struct verdict *verdict = &record->id.verdict;
	u32 retries = READ(TCP_SOCK(sk)->total_retrans);
	struct setup *setup = find_setup(sk);
	bool wait_for_return = setup && setup->caller_waits;

	if (!kind_wanted(KIND_CONNECT) && !failed && !retries)
		return; /* it has no evidence to free */
	start_record(record, conn, KIND_CONNECT, now);
	record->elapsed_ns = since(conn->began_ns, now);
	if (retries)
		verdict->signs |= SIGN_RETRIED;
	if (failed) {
		verdict->signs |= SIGN_FAILED | (conn->reset_received ? SIGN_RESET_RECEIVED : 0);
		verdict->error = READ(sk->sk_err);
	}
	if (failed && !verdict->error && !READ(TCP_SOCK(sk)->segs_out) && !READ(sk->sk_shutdown)) {
		note_unsent_connect(record, sk);
		wait_for_return = SETTINGS.call_hooks;
	} else if (failed || retries) {
		take_handshake_evidence(record, sk);
		record->facts.attempt.retries = retries;
	}

	if (wait_for_return && hold(record, conn, sk))
		return;
	finish_setup(record, sk, 0);
	emit(record);
}

INLINE bool claim_accept(struct conn *conn)
{
	return !fetch_and_add(&conn->accepts, 1);
}

/* Without call hooks the end of the handshake stands for the accept. With them, one that they
 * missed shows at the close, by the socket having had an owner. */
INLINE bool accept_implied(struct conn *conn, struct sock *sk, int new, bool opening)
{
	if (conn->role != ROLE_SERVER)
		return false;
	if (!SETTINGS.call_hooks)
		return opening && new != TCP_CLOSE;
	if (conn->accepts || !conn->began_ns)
		return false;
	/* MPTCP clears a subflow's sk_socket without marking it dead, but only an owner sends a FIN. */
	if (READ(sk->sk_socket) || has_flag(sk, SOCK_DEAD) || fin_queued(new))
		conn->had_owner = true;
	return new == TCP_CLOSE && conn->had_owner;
}

INLINE void advance(struct record *record, struct conn *conn, struct sock *sk, int old, int new,
		    u64 now)
{
	/* Two ends that connect to each other at once both pass through SYN_RECV. */
	bool opening = !conn->opened && new != TCP_SYN_RECV;

	if (!conn->began_ns && !conn->owner.flags && conn->inode)
		find_older_owner(conn); /* adopted before Python had read /proc */
	place_conn(record, conn, sk);
	emit_state(record, conn, old, new, now, since(conn->changed_ns, now));
	conn->changed_ns = now;
	note_closer(conn, sk, old, new);

	if (opening && conn->role == ROLE_CLIENT)
		report_connect(record, conn, sk, new == TCP_CLOSE, now);
	if (opening && new != TCP_CLOSE) {
		conn->opened = true;
		conn->opened_ns = now;
	}
	if (conn->opened && kind_wanted(KIND_ACCEPT) && accept_implied(conn, sk, new, opening) && claim_accept(conn)) {
		start_record(record, conn, KIND_ACCEPT, conn->opened_ns);
		emit(record);
	}
	if (conn->opened && new == TCP_CLOSE && kind_wanted(KIND_CLOSE))
		report_close(record, conn, sk, old, now);

	if (opening && new != TCP_CLOSE && !conn->holding && !place_wanted(&conn->place))
		map_delete(conns, &sk);
}

/* After a gap, the time in the old state is unknown, and the handshake may be long over. */
INLINE void follow_state(struct conn *conn, int old, int new)
{
	if (count_gap(conn, old)) {
		conn->changed_ns = 0;
		if (old != TCP_SYN_SENT && old != TCP_SYN_RECV)
			conn->opened = true;
	}
	conn->state = new;
}

INLINE void on_state_change(struct sock *sk, int old, int new)
{
	/* MPTCP's own socket changes state too; its subflows are the connections. */
	if (old == new || READ(sk->sk_protocol) != IPPROTO_TCP)
		return;

	bool cloned = old == TCP_LISTEN && new == TCP_SYN_RECV;
	struct conn *conn = find_own_conn(sk, cloned ? TCP_CLOSE : old);
	struct record record;
	bool listen_failed = old == TCP_LISTEN && !cloned &&
			     !has_flag(sk, KERNEL_ENUM(sock_flags, SOCK_RCU_FREE));

	/* A failed listen waits for its errno, if a hook will see one. A connect waits for its caller
	 * to wake, even if the peer's FIN comes first. */
	if (conn && !(listen_failed && SETTINGS.call_hooks) && new != TCP_CLOSE_WAIT)
		release(conn, sk, 0, 0);

	/* Even a hidden socket must not inherit what an earlier life of this address left. */
	if (conn && (cloned || new == TCP_SYN_SENT || new == TCP_LISTEN))
		forget_conn(conn, sk);

	/* Reading the clock is dear, so a hidden connection never comes to it. */
	if (cloned) {
		begin_child(sk, bpf_ktime_get_ns());
	} else if (new == TCP_SYN_SENT) {
		begin_connect(sk, bpf_ktime_get_ns());
	} else if (new == TCP_LISTEN) {
		begin_listen(&record, sk, bpf_ktime_get_ns());
	} else if (conn || (conn = adopt(sk, old))) {
		follow_state(conn, old, new);
		if (old == TCP_LISTEN)
			end_listen(&record, conn, sk, bpf_ktime_get_ns());
		else
			advance(&record, conn, sk, old, new, bpf_ktime_get_ns());
	}
}

INLINE u64 swap_last_change(u64 change)
{
	u64 *last = map_single(last_change), earlier = last ? *last : 0;

	if (last)
		*last = change;
	return earlier;
}

INLINE void note_state_change(struct sock *sk, int new)
{
	swap_last_change((u64)sk + new);
}

/* The kernel skips a program that is already running on this CPU, under a softirq or in a task
 * that was preempted. On a busy host that is common, so a second copy follows on the same
 * tracepoint, and takes the changes that the first one missed. */
INLINE void on_skipped_state_change(struct sock *sk, int old, int new)
{
	if (swap_last_change(0) == (u64)sk + new)
		return;

	/* Another task may have run between the two programs, so only the socket's entry can tell.
	 * To handle a socket that has none a second time does no harm: the filters hide it. */
	struct conn *conn = find_conn(sk);

	if (conn && conn->state == new)
		return;
	COUNT(rescued);
	on_state_change(sk, old, new);
}
