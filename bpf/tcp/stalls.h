/* Reports a hindrance that has lasted for --stall, and its end. */
#pragma once
#include "evidence.h"
#include "leaks.h"

/* A hindrance is watched from this share of --stall on. */
#define WATCH_AFTER_NS (SETTINGS.tcp.stall_ns / 6)

/* Those that had a hindrance when last seen. Python goes back to them more often than a walk on a
 * large host would. Any that find no room here are left to the walk. */
DEFINE_MAP(watched_sockets, HASH, 1 << 14, struct sock *, u8);

struct queues {
	u32 unacked_bytes; /* in flight */
	u32 unsent_bytes;
	u32 unread_bytes;
	u32 retransmits;
};
DEFINE_SECTION(queues, 21);

struct hindrance {
	u64 stalled_ns;
	u32 missing_bytes; /* in its hole, if it has just one */
	u32 timeouts;      /* in a row */
	bool only_small_passed;
};
DEFINE_SECTION(hindrance, 22);

/* A FIN takes a sequence number, but is no byte. */
INLINE void read_queues(struct queues *queues, struct sock *sk, int state)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);
	u32 unacked_from = READ(tcp->snd_una), unsent_from = READ(tcp->snd_nxt);
	s32 queued = READ(tcp->write_seq) - unacked_from - fin_queued(state);
	s32 unread = READ(tcp->rcv_nxt) - READ(tcp->copied_seq) - has_flag(sk, SOCK_DONE);

	if (queued > 0) {
		queues->unacked_bytes = shorter(unsent_from - unacked_from, queued);
		queues->unsent_bytes = queued - queues->unacked_bytes;
	}
	queues->unread_bytes = unread > 0 ? unread : 0;
	queues->retransmits = READ(tcp->total_retrans);
}

/* The last drop, since the stall began, of what it sends or of what it waits for. */
INLINE struct fate *find_stalling_drop(const struct conn *conn, struct sock *sk)
{
	u64 evidence = conn->stall.evidence;
	u64 since_ns = conn->stall.since_ns - shorter(TRANSIT_NS, conn->stall.since_ns);
	u32 expected = READ(TCP_SOCK(sk)->rcv_nxt);
	struct fate *fate = NULL;

	if (evidence & EVIDENCE(NO_ACK))
		fate = find_stray(sk, READ(TCP_SOCK(sk)->snd_una), since_ns);
	if (fate || !(evidence & (EVIDENCE(NO_ACK) | EVIDENCE(HOLE))))
		return fate;
	fate = map_find(strays, &expected);
	if (!fate || fate->time_ns < since_ns)
		return NULL;

	u16 port = fate->sender.port;

	return port == conn->tuple.rport || (conn->has_translation && port == conn->translated.rport) ?
		       fate : NULL;
}

/* Adds the evidence and the facts of the socket's stall to the scratch's record. */
SUBPROGRAM int describe_stall(u32 slot, u64 sk_address, u32 under_way)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sock *sk = (struct sock *)sk_address;
	struct conn *conn = find_conn(sk);

	if (is_null(scratch) || !conn || !scratch)
		return 0;

	struct record *record = &scratch->record;
	struct hindrance *facts = ADD_SECTION(record, hindrance);
	struct hole hole = find_hole(sk, conn->stall.evidence & CANNOT_SEND);
	u32 full = READ(TCP_SOCK(sk)->mss_cache);

	record->id.outcome.evidence |= EVIDENCE(FAILED) | conn->stall.evidence;
	facts->stalled_ns = record->time_ns - shorter(conn->stall.since_ns, record->time_ns);
	facts->missing_bytes = hole.missing;
	facts->timeouts = READ(CONNECTION_SOCK(sk)->icsk_retransmits);
	facts->only_small_passed = READ(TCP_SOCK(sk)->bytes_acked) < full &&
				   READ(TCP_SOCK(sk)->snd_nxt) - READ(TCP_SOCK(sk)->snd_una) >= full;
	if (conn->stall.evidence & EVIDENCE(HALF_CLOSED))
		*ADD_SECTION(record, leak) = find_leak(conn, facts->stalled_ns, under_way);

	struct fate *fate = find_stalling_drop(conn, sk);

	if (fate)
		add_fate(record, fate);
	return 0;
}

INLINE bool is_stalled(const struct conn *conn, u64 now, bool under_way)
{
	u64 waited_ns = now - shorter(conn->stall.since_ns, now);

	if (conn->stall.reported)
		return true;
	if (!conn->stall.evidence || waited_ns < SETTINGS.tcp.stall_ns)
		return false;
	return !(conn->stall.evidence & EVIDENCE(HALF_CLOSED)) || is_leaked(conn, waited_ns, under_way);
}

INLINE void start_stall_record(struct record *record, const struct conn *conn, struct sock *sk,
			       int state, u64 now)
{
	start_record(record, conn, KIND_STALL, now);
	record->elapsed_ns = now - shorter(conn->stall.since_ns, now);
	record->id.outcome.old_state = state;
	read_queues(ADD_SECTION(record, queues), sk, state);
}

/* If a stall that was reported is over. */
SUBPROGRAM int report_recovery(u32 slot, u64 sk_address, u32 state, u64 now)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sock *sk = (struct sock *)sk_address;
	struct conn *conn = find_conn(sk);

	if (is_null(scratch) || !conn || !scratch || !has_moved_on(&conn->stall, sk))
		return 0;
	conn->stall.reported = false;
	start_stall_record(&scratch->record, conn, sk, state, now);
	emit(&scratch->record);
	return 0;
}

/* The entry of a socket that the walk has found. NULL if it is closing on another CPU, or if the
 * entry is left from an earlier socket whose end went unseen. */
INLINE struct conn *find_walked_conn(struct sock *sk)
{
	struct conn *conn = find_conn(sk);

	if (!conn || conn->state == TCP_CLOSE)
		return NULL;
	return !conn->has_tuple || conn->tuple.lport == local_port(sk) ? conn : NULL;
}

/* Gives the socket an entry, if the filters allow. */
SUBPROGRAM int adopt_walked(u64 sk_address, u32 state)
{
	struct sock *sk = (struct sock *)sk_address;
	struct conn *conn = find_conn(sk) ? NULL : adopt(sk, state);

	if (conn)
		learn_flow(conn, sk);
	return 0;
}

/* Gives whether the socket has just been found to be stalled. */
SUBPROGRAM int follow_hindrance(u64 sk_address, u32 state, u64 now)
{
	struct sock *sk = (struct sock *)sk_address;
	struct walk *walk = map_single(walk_state);
	struct conn *conn = find_walked_conn(sk);

	if (is_null(walk) || !conn || !walk)
		return false;

	struct stall *stall = &conn->stall;

	update_stall(stall, sk, state, now);
	if (!stall->evidence)
		return false;
	if (stall->evidence & EVIDENCE(NO_ACK))
		walk->no_ack_jiffies = bpf_jiffies64();

	u64 waited_ns = now - stall->since_ns, half = SETTINGS.tcp.stall_ns / 2;

	if (stall->evidence & EVIDENCE(HALF_CLOSED) && waited_ns >= half)
		count_half_closed(conn, waited_ns, walk->round);
	/* A slow reader may leave no trace in the socket's clocks, so it is given time to show. */
	if (stall->evidence & EVIDENCE(NOT_READING) && now - stall->seen_ns < half)
		return false;
	return !stall->reported && !conn->ended && is_stalled(conn, now, true);
}

/* Whether a socket that is not watched yet should be. */
INLINE bool is_held_up(struct sock *sk, int state, u64 now)
{
	u64 hindrance = find_hindrance((u64)sk, state);

	/* Each segment beyond a hole starts the clock again. */
	return hindrance & EVIDENCE(HOLE) ||
	       (hindrance && time_hindered((u64)sk, hindrance, now) >= WATCH_AFTER_NS);
}

/* Gives whether to come back to it soon. A leak is in no hurry, and may be of thousands, so each
 * walk finds those again. */
INLINE bool watch_socket(u32 slot, u64 sk_address, u64 now)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sock *sk = (struct sock *)sk_address;
	struct conn *conn = find_walked_conn(sk);
	int state = state_of(sk);

	if (!scratch || !is_past_handshake(state) || !is_in_table(sk, state))
		return false;
	if (conn && conn->waiter != WAITER_SOMEBODY && awaits_first_answer(sk))
		conn->waiter = is_waited_on(sk) ? WAITER_SOMEBODY : WAITER_NOBODY;
	if (!(conn && conn->stall.evidence) && !is_held_up(sk, state, now))
		return false;
	if (!conn)
		adopt_walked(sk_address, state);
	else if (conn->stall.reported && !conn->ended)
		report_recovery(slot, sk_address, state, now);

	bool is_news = follow_hindrance(sk_address, state, now);

	conn = find_walked_conn(sk);
	if (!conn)
		return false;
	if (is_news && tracing_at(map_single(session), now)) {
		conn->stall.reported = true;
		start_stall_record(&scratch->record, conn, sk, state, now);
		describe_stall(slot, sk_address, true);
		emit(&scratch->record);
	}
	return conn->stall.evidence & ~EVIDENCE(HALF_CLOSED);
}

/* The sockets are those that the walk has found, or else `watched` ones. */
SUBPROGRAM int take_socket(u32 slot, u64 sk, u32 watched, u64 now)
{
	if (!watched && map_find(watched_sockets, &sk))
		return 0;
	if (watch_socket(slot, sk, now))
		map_find_or_make(watched_sockets, &sk);
	else if (watched)
		map_delete(watched_sockets, &sk);
	return 0;
}

INLINE void on_watch_request(struct record *record, bool watched)
{
	u64 now = bpf_ktime_get_ns();

	FOR_FOUND_SOCKETS(take_socket(slot_of(record), sk, watched, now));
}

ON_REQUEST(watch, WITH_RECORD(on_watch_request(record, ARG(0))))
