/* The state machine: births, and which change gives which event. */
#pragma once
#include "openings.h"
#include "testimonies.h"

/* Beside evidence, asks testify() to judge for itself. */
#define MAY_HAVE_FAILED EVIDENCE(FAILED)

struct listen_call {
	u32 backlog;
};
DEFINE_SECTION(listen_call, 2);

/* The change that was last handled on this CPU: the socket's address plus its new state, or
 * plus 0 as it is freed. */
DEFINE_MAP(last_change, PERCPU_ARRAY, 1, u32, u64);

/* The socket that last began to listen on this CPU. */
DEFINE_MAP(last_listen, PERCPU_ARRAY, 1, u32, struct sock *);

/* Only SYN_SENT and LISTEN are set while the socket's owner is the running task. The other changes
 * happen under whichever task a packet or timer interrupts. */
INLINE void find_caller(struct owner *owner, struct sock *sk)
{
	struct sock *first = joined_subflow(sk);

	if (!first) {
		running_owner(owner);
		return;
	}

	/* MPTCP's path manager opens further subflows for the application. */
	struct conn *sibling = find_conn(first) ?: adopt(first, state_of(first));

	if (sibling)
		*owner = sibling->owner;
	else
		ZERO(*owner);
}

INLINE void begin_connect(struct record *record, struct sock *sk, u64 now)
{
	struct owner *owner = &record->id.owner;

	note_connector(sk);
	if (!in_wanted_netns(sk))
		return;
	find_caller(owner, sk);
	if (SETTINGS.filters & OWNER_FILTERS && owner_hides(owner, netns_of(sk)))
		return;

	struct conn *conn = new_conn(sk, ROLE_CLIENT, false, now);

	if (!conn)
		return;
	conn->state = TCP_SYN_SENT;
	conn->owner = *owner;
	conn->old_port = READ(sk->__sk_common.skc_num) ? 0 : local_port(sk);
	conn->attempt.strays_before = count_strays();
	if (SETTINGS.tcp.fallbacks)
		note_next_attempt(owner->pid, (u64)sk, now);
}

/* Without call hooks, a listen is held until Python asks for it, and thousands may come first. */
INLINE void finish_last_listen(struct record *record, struct sock *next)
{
	struct sock **last = SETTINGS.tcp.call_hooks ? NULL : map_single(last_listen);

	if (!last)
		return;
	on_release_request(record, *last, false);
	*last = next;
}

INLINE void begin_listen(struct record *record, struct sock *sk, u64 now)
{
	finish_last_listen(record, sk);
	forget_setup(sk);

	struct conn *conn = new_conn(sk, ROLE_SERVER, true, now);

	if (!conn)
		return;
	conn->state = TCP_LISTEN;
	running_owner(&conn->owner);
	read_tuple(&conn->tuple, sk);
	conn->tuple.lport = READ(sk->__sk_common.skc_num); /* inet_sport may be an earlier life's */
	conn->has_tuple = true;
	conn->opened_ns = now;
	conn->inode = inode_of(sk);

	start_record(record, conn, KIND_LISTEN, now);
	ADD_SECTION(record, listen_call)->backlog = READ(sk->sk_max_ack_backlog);
	if (conn->tuple.lport)
		register_listener(sk, conn->inode, record);
	hold(record, conn, sk);
	note_listener_change(conn->inode);
}

INLINE void begin_child(struct record *record, struct sock *sk, u64 now)
{
	struct sock *listener = listener_of_clone(sk);
	struct conn *parent = listener ? find_listener_conn(listener) : NULL;
	struct birth *birth = map_single(last_birth);

	if (birth)
		*birth = (struct birth){ sk, listener, bpf_jiffies64() };
	if (parent)
		release(record, parent, listener, 0, 0);
	if (!in_wanted_netns(listener ?: sk))
		return;

	struct conn *conn = new_conn(sk, ROLE_SERVER, false, now);

	if (parent)
		note_arrival(listener, parent->inode, parent->tuple.netns);
	if (!conn)
		return;
	conn->state = TCP_SYN_RECV;
	if (parent) {
		if (!parent->owner.flags)
			find_preexisting_owner(parent); /* adopted before Python had read /proc */
		conn->owner = parent->owner;
		conn->tuple.netns = parent->tuple.netns;
	}
}

INLINE void end_listen(struct record *record, struct conn *conn, struct sock *sk, u64 now)
{
	bool listened = has_flag(sk, KERNEL_ENUM(sock_flags, SOCK_RCU_FREE));
	u64 death = death_evidence();

	retire_listener(sk, conn->inode, now, listened, death ? fatal_signal() : 0,
			death & EVIDENCE(OOM_KILLED));
	if (!listened)
		return;
	emit_state(record, conn, TCP_LISTEN, TCP_CLOSE, now, since(conn->changed_ns, now));
	start_record(record, conn, KIND_CLOSE, now);
	record->elapsed_ns = since(conn->opened_ns, now);
	record->id.outcome.evidence = EVIDENCE(CLOSED_LOCALLY);
	emit(record);
}

/* Without call hooks the end of the handshake stands for the accept. With them, one that they
 * missed shows at the close, by the socket having had an owner. */
INLINE bool accept_implied(struct conn *conn, struct sock *sk, int new, bool opening)
{
	if (conn->role != ROLE_SERVER)
		return false;
	if (!SETTINGS.tcp.call_hooks)
		return opening && new != TCP_CLOSE;
	if (conn->accepts || !conn->began_ns)
		return false;
	/* MPTCP clears a subflow's sk_socket without marking it dead, but only an owner sends a FIN. */
	if (READ(sk->sk_socket) || has_flag(sk, SOCK_DEAD) || fin_queued(new))
		conn->had_owner = true;
	return new == TCP_CLOSE && conn->had_owner;
}

/* For a change of an open connection's state. Gives as advance(). */
INLINE u64 advance_open(struct record *record, struct conn *conn, struct sock *sk, int old, int new,
			u64 now)
{
	if (conn->ended)
		return 0;
	if (conn->stall.reported)
		report_recovery(slot_of(record), (u64)sk, old, bpf_ktime_get_ns());

	u64 trouble = trouble_evidence(conn, sk, old, new);
	u64 left = conn->role == ROLE_SERVER && new == TCP_FIN_WAIT1 ? left_request_evidence(sk) : 0;

	if (!trouble && new != TCP_CLOSE)
		return left;
	conn->ended = true;
	now = now ?: bpf_ktime_get_ns();

	bool failed = kind_wanted(KIND_CLOSE) ? report_close(record, conn, sk, old, new, trouble, now) :
						may_have_failed(sk, old);

	return trouble | left | (failed ? MAY_HAVE_FAILED : 0);
}

/* The clock is slow to read, so this gives 0 where no time is needed. */
INLINE u64 time_of_change(const struct conn *conn, struct sock *sk, int new, bool opening)
{
	if (new == TCP_CLOSE || kind_wanted(KIND_STATE))
		return bpf_ktime_get_ns();
	if (!opening)
		return 0;
	/* But for Fast Open, one packet makes a server's socket and opens it. */
	return conn->role == ROLE_SERVER && conn->began_ns && was_just_born(sk) ? conn->began_ns :
										  bpf_ktime_get_ns();
}

/* Gives what the socket should testify to, if anything. */
INLINE u64 advance(struct record *record, struct conn *conn, struct sock *sk, int old, int new)
{
	/* Two ends that connect to each other at once both pass through SYN_RECV. */
	bool opening = !conn->opened && new != TCP_SYN_RECV;
	u64 now = time_of_change(conn, sk, new, opening);

	if (!conn->began_ns && !conn->owner.flags && conn->inode)
		find_preexisting_owner(conn); /* adopted before Python had read /proc */

	bool first_sight = learn_tuple(conn, sk);
	u64 elapsed_ns = since(conn->changed_ns, now);

	if (opening)
		identify(record, conn, sk, new == TCP_CLOSE);
	learn_flow(conn, sk);
	if (opening && conn->role == ROLE_SERVER)
		elapsed_ns = time_server_handshake(conn, sk);
	if (first_sight)
		emit_first_state(record, conn);
	emit_state(record, conn, old, new, now, elapsed_ns);
	conn->changed_ns = now;
	note_closer(conn, sk, old, new);

	if (opening && conn->role == ROLE_CLIENT) {
		note_handshake_ending(record, conn, sk, new == TCP_CLOSE, now);
		report_connect(record, conn, sk, new == TCP_CLOSE, now);
		end_attempt(&conn->attempt);
	}
	if (opening && new != TCP_CLOSE) {
		conn->opened = true;
		conn->opened_ns = now;
		conn->opened_jiffies = bpf_jiffies64();
	}
	if (conn->opened && kind_wanted(KIND_ACCEPT) && accept_implied(conn, sk, new, opening) &&
	    claim_accept(conn))
		report_accept(record, conn, sk, conn->opened_ns, 0);
	if (!opening || new == TCP_CLOSE)
		return conn->opened ? advance_open(record, conn, sk, old, new, now) : 0;

	bool hidden = hidden_once_open(conn);

	if (conn->role == ROLE_CLIENT)
		await_server(sk, conn->flow, hidden ? conn : NULL);
	if (hidden)
		delete_conn(conn, sk);
	return 0;
}

/* A socket that the filters hide may be the other end of one that they show. Gives as advance(). */
INLINE u64 advance_hidden(struct record *record, struct sock *sk, int old, int new)
{
	if (old == TCP_SYN_SENT && kind_wanted(KIND_REJECT))
		note_hidden_ending(record, sk, new == TCP_CLOSE);
	if (old == TCP_SYN_SENT && new == TCP_ESTABLISHED)
		await_server(sk, flow_of_opening_client(sk), NULL);
	if (old == TCP_SYN_RECV && new == TCP_ESTABLISHED)
		server_opened(record, sk, flow_of_socket(sk, ROLE_SERVER));
	if (old == TCP_SYN_SENT || old == TCP_LISTEN)
		return 0;

	u64 death = is_departure(sk, old, new) ? death_evidence() : 0;

	if (new == TCP_FIN_WAIT1)
		return death | left_request_evidence(sk);
	return death | (new == TCP_CLOSE && may_have_failed(sk, old) ? MAY_HAVE_FAILED : 0);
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

INLINE void on_state_change(struct record *record, struct sock *sk, int old, int new)
{
	if (old == new)
		return;

	bool cloned = old == TCP_LISTEN && new == TCP_SYN_RECV;
	bool born = cloned || new == TCP_SYN_SENT || new == TCP_LISTEN;
	struct conn *conn = find_own_conn(sk, cloned ? TCP_CLOSE : old);

	/* Only a hidden socket's opening, its end and its owner's death can matter to another. */
	if (!conn && !born && new != TCP_ESTABLISHED && new != TCP_CLOSE && hidden_by_ports(sk) &&
	    !(new == TCP_FIN_WAIT1 && death_evidence()))
		return;

	/* MPTCP's own socket changes state too; its subflows are the connections. An entry that
	 * knows the old state is a TCP socket's, which saves asking. */
	if ((born || !conn || conn->state != old) && READ(sk->sk_protocol) != IPPROTO_TCP)
		return;

	bool listen_failed = old == TCP_LISTEN && !cloned &&
			     !has_flag(sk, KERNEL_ENUM(sock_flags, SOCK_RCU_FREE));

	/* A failed listen waits for its errno, if a hook will see one. A connect waits for its caller
	 * to wake, even if the peer's FIN comes first. */
	if (conn && !(listen_failed && SETTINGS.tcp.call_hooks) && new != TCP_CLOSE_WAIT)
		release(record, conn, sk, 0, 0);

	/* Even a hidden socket must not inherit what an earlier life of this address left. */
	if (conn && born)
		forget_conn(conn, sk);

	/* The clock is slow to read, so it is read only where the time is needed. */
	if (cloned) {
		begin_child(record, sk, bpf_ktime_get_ns());
	} else if (new == TCP_SYN_SENT) {
		begin_connect(record, sk, bpf_ktime_get_ns());
	} else if (new == TCP_LISTEN) {
		begin_listen(record, sk, bpf_ktime_get_ns());
	} else {
		conn = conn ?: adopt(sk, old);
		if (conn)
			follow_state(conn, old, new);
		if (conn && old == TCP_LISTEN) {
			end_listen(record, conn, sk, bpf_ktime_get_ns());
			return;
		}

		u64 evidence = conn ? advance(record, conn, sk, old, new) :
				      advance_hidden(record, sk, old, new);

		if (evidence)
			testify(slot_of(record), (u64)sk, old, new, evidence & ~MAY_HAVE_FAILED);
	}
}

INLINE u64 swap_last_change(u64 change)
{
	u64 *last = map_single(last_change), earlier = last ? *last : 0;

	if (last)
		*last = change;
	return earlier;
}

/* The kernel skips a program that is already running on this CPU, under a softirq or in a task
 * that was preempted. On a busy host that is common, so a stand-in follows on the same tracepoint,
 * and takes the changes that the first program missed. */
INLINE bool change_was_skipped(struct sock *sk, int new)
{
	if (swap_last_change(0) == (u64)sk + new)
		return false;

	/* Another task may have run between the two programs, so only the socket's entry can tell.
	 * To handle a socket that has none a second time does no harm: the filters hide it. */
	struct conn *conn = find_conn(sk);

	if (conn && conn->state == new)
		return false;
	COUNT(rescued);
	return true;
}

/* Or the socket's entry would stay until its address is reused. A second run does no harm. */
INLINE bool destroy_was_skipped(struct sock *sk)
{
	if (swap_last_change(0) == (u64)sk)
		return false;
	COUNT(rescued);
	return true;
}

#define HANDLE_STATE_CHANGE WITH_RECORDS(OUTBOX_RECORDS, on_state_change(record, PTR(0), ARG(1), ARG(2)))

ON_TRACEPOINT(inet_sock_set_state, HANDLE_STATE_CHANGE; swap_last_change(ARG(0) + (int)ARG(2)))
ON_TRACEPOINT(skipped_inet_sock_set_state, if (change_was_skipped(PTR(0), ARG(2))) HANDLE_STATE_CHANGE)
ON_TRACEPOINT(tcp_destroy_sock, on_destroy(PTR(0)); swap_last_change(ARG(0)))
ON_TRACEPOINT(skipped_tcp_destroy_sock, if (destroy_was_skipped(PTR(0))) on_destroy(PTR(0)))
