/* The end of a handshake: a connect's outcome, and an accept. */
#pragma once
#include "evidence.h"
#include "fallbacks.h"
#include "held.h"
#include "peers.h"

/* The ports from which the kernel chooses: net.ipv4.ip_local_port_range. */
struct port_range {
	u16 lowest;
	u16 highest;
};
DEFINE_SECTION(port_range, 7);

INLINE void add_port_range(struct record *record, struct sock *sk)
{
	u32 range = local_port_range(net_of(sk));

	*ADD_SECTION(record, port_range) = (struct port_range){ range, range >> 16 };
}

/* The kernel gave up before sending a SYN, and has not chosen the errno yet. */
INLINE void note_unsent_connect(struct record *record, struct sock *sk)
{
	record->elapsed_ns = 0;
	record->id.outcome.evidence |= EVIDENCE(AT_ONCE) | EVIDENCE(PORT_SOUGHT);
	if (!record->id.tuple.lport)
		record->id.outcome.evidence |= EVIDENCE(NO_PORT);
	add_port_range(record, sk);
}

/* For a socket that leaves SYN_SENT. One that connect() has returned from has moved on. */
INLINE bool in_connect_call(struct sock *sk)
{
	struct socket *socket = READ(sk->sk_socket);

	return (int)READ(socket->state) == SS_UNCONNECTED && !READ(sk->sk_shutdown);
}

INLINE void report_connect(struct record *record, struct conn *conn, struct sock *sk, bool failed,
			   u64 now)
{
	struct outcome *outcome = &record->id.outcome;
	u32 retries = READ(TCP_SOCK(sk)->total_retrans);
	struct setup *setup = find_setup(sk);
	bool wait_for_return = setup && setup->caller_waits;
	bool unsent = failed && !READ(TCP_SOCK(sk)->segs_out);

	/* Fast Open lets connect() return with nothing sent. Closed then, it has made no attempt. */
	if (!kind_wanted(KIND_CONNECT) || (unsent && !in_connect_call(sk)))
		return;
	start_record(record, conn, KIND_CONNECT, now);
	record->elapsed_ns = since(conn->began_ns, now);
	add_retries(record, retries);
	if (failed) {
		outcome->evidence |= EVIDENCE(FAILED);
		if (conn->reset_received)
			outcome->evidence |= EVIDENCE(RESET_RECEIVED);
		outcome->error = unsent ? 0 : READ(sk->sk_err); /* only a SYN clears an old one */
	}
	if (unsent) {
		note_unsent_connect(record, sk);
		wait_for_return = SETTINGS.tcp.call_hooks;
	} else if (failed || retries) {
		add_handshake_evidence(record, &conn->attempt, sk, retries);
		if (failed)
			add_queued_icmp_error(record, sk);
		/* A held record takes these from the entry when it is released. */
		conn->peer = record->peer;
		if (record->translated.lport)
			set_translation(conn, &record->translated);
	}

	if (wait_for_return && hold(record, conn, sk))
		return;
	finish_setup(record, sk, 0);
	emit(record);
}

INLINE void note_handshake_ending(struct record *record, const struct conn *conn, struct sock *sk,
				  bool failed, u64 now)
{
	enum ending ending = !failed ? CONNECTED : READ(sk->sk_err) ? CONNECT_FAILED : CONNECT_ABANDONED;

	scratch_of(record)->tuple = conn->tuple;
	note_ending(record, conn->owner.pid, ending, conn->flow ?: conn->number, conn->began_ns, now);
}

/* Whether the caller is the one to report the accept. Two that ask at the same instant may both
 * be refused, which is counted. */
INLINE bool claim_accept(struct conn *conn)
{
	if (conn->accepts)
		return false;

	u64 turn = add_one(&conn->accepts);

	if (!turn)
		COUNT(gaps);
	return turn == 1;
}

INLINE void report_accept(struct record *record, struct conn *conn, struct sock *sk, u64 time_ns,
			  u64 queued_ns)
{
	start_record(record, conn, KIND_ACCEPT, time_ns);
	record->elapsed_ns = queued_ns;
	add_retries(record, conn->retries);
	if (conn->retries)
		add_late_accept_evidence(record, sk);
	emit(record);
}

/* Until the last ACK a server has only a request, which no hook sees. The kernel has timed the round
 * trip since, unless it sent the SYN-ACK again. Gives that time, or 0. */
INLINE u64 time_server_handshake(struct conn *conn, struct sock *sk)
{
	u32 retries = READ(TCP_SOCK(sk)->total_retrans);

	if (!retries)
		return kind_wanted(KIND_STATE) ? (READ(TCP_SOCK(sk)->srtt_us) >> 3) * 1000ull : 0;
	/* TCP_DEFER_ACCEPT sends it again on purpose, to a client that has yet to write. */
	if (!READ(CONNECTION_SOCK(listener_of(sk))->icsk_accept_queue.rskq_defer_accept))
		conn->retries = retries;
	return 0;
}

/* Its handshake is over. It learns its flow, and what lies between it and the other end. */
INLINE void identify(struct record *record, struct conn *conn, struct sock *sk, bool failed)
{
	if (conn->role == ROLE_SERVER)
		conn->flow = flow_of_socket(sk, ROLE_SERVER);
	else if (!failed)
		conn->flow = flow_of_opening_client(sk);
	else if (READ(TCP_SOCK(sk)->segs_out))
		conn->flow = flow_of_attempt(own_isn(sk, ROLE_CLIENT));
	learn_translation(sk);
	if (!failed && conn->role == ROLE_SERVER)
		server_opened(record, sk, conn->flow);
}

/* Only now are the ports known, by which the filters may hide it. Where a call hook will see the
 * accept, it may yet get another owner. */
INLINE bool hidden_once_open(const struct conn *conn)
{
	bool owner_is_final = !SETTINGS.tcp.call_hooks && conn->began_ns;

	if (conn->holding)
		return false;
	/* Without its entry it would be taken up again, with no word of the NAT that excludes it. */
	if (SETTINGS.filters & (1 << FILTER_EXCLUDE_PORT | 1 << FILTER_EXCLUDE_ADDR) &&
	    conn->has_translation)
		return false;
	return !ends_wanted(&conn->tuple, conn->has_translation ? &conn->translated : &conn->tuple) ||
	       (owner_is_final && owner_hides(&conn->owner, conn->tuple.netns));
}
