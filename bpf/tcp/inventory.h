/* What is open now: a record for each socket that the walk finds, or a count of them. */
#pragma once
#include "endings.h"

/* A socket that the filters hide is listed too, as it may be the other end of one that they show.
 * Python judges its addresses again, once it knows what NAT makes of them. */
DEFINE_EVIDENCE(HIDDEN, 46);
DEFINE_EVIDENCE(HIDDEN_BY_ADDRESS, 47);

struct vitals {
	s64 age_ns;
	u32 mss;
	u32 cwnd;
};
DEFINE_SECTION(vitals, 25);

DEFINE_RING(inventory_ring);
/* By the fields that the view groups by. */
DEFINE_MAP(open_counts, HASH, 1 << 15, struct identity, u64);

/* All that is left of a closed connection, and all that there is of one that is being asked for. */
INLINE void describe_minisock(struct record *record, struct sock *sk, int state)
{
	struct identity *id = &record->id;

	read_common_ends(&id->tuple, sk);
	id->tuple.netns = netns_of(sk);
	if (state == TCP_TIME_WAIT) {
		id->outcome.old_state = READ(((struct inet_timewait_sock *)sk)->tw_substate);
		return;
	}
	id->outcome.old_state = TCP_SYN_RECV;
	id->outcome.role = ROLE_SERVER;
	listener_owner(&id->owner, &id->tuple);
}

/* For a socket that has no entry. */
INLINE void describe_stranger(struct record *record, struct sock *sk)
{
	struct identity *id = &record->id;
	u32 inode = inode_of(sk);
	struct owner *owner = map_find(inode_owners, &inode);

	read_tuple(&id->tuple, sk);
	id->outcome.role = role_of(sk);
	if (owner)
		id->owner = *owner;
	else if (!inode && id->outcome.role == ROLE_SERVER && !has_flag(sk, SOCK_DEAD))
		listener_owner(&id->owner, &id->tuple);
}

/* Starts the scratch's record. */
SUBPROGRAM int identify_socket(u32 slot, u64 sk_address, u32 state, u64 now)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sock *sk = (struct sock *)sk_address;

	if (!scratch)
		return 0;

	struct record *record = &scratch->record;
	bool whole = state != TCP_TIME_WAIT && state != TCP_NEW_SYN_RECV;
	struct conn *conn = whole ? find_walked_conn(sk) : NULL;

	if (conn)
		start_record(record, conn, KIND_SOCKET, now);
	else
		clear_record(record, now);
	record->id.outcome.kind = KIND_SOCKET;
	record->id.outcome.old_state = state;
	if (!whole)
		describe_minisock(record, sk, state);
	else if (!conn)
		describe_stranger(record, sk);
	else if (!conn->has_tuple)
		read_tuple(&record->id.tuple, sk);
	return 0;
}

/* The kernel keeps no time of opening, but a direction that has had no data still has its first. */
INLINE s64 age_of(const struct conn *conn, struct sock *sk, const struct totals *totals, u64 now)
{
	if (conn && conn->opened_ns)
		return now - shorter(conn->opened_ns, now);
	if (!totals->bytes_received && !READ(TCP_SOCK(sk)->data_segs_in))
		return ns_since(READ(CONNECTION_SOCK(sk)->icsk_ack.lrcvtime));
	return totals->bytes_sent ? -1 : (s64)ns_since(READ(TCP_SOCK(sk)->lsndtime));
}

/* For a socket whose handshake is over. */
SUBPROGRAM int add_figures(u32 slot, u64 sk_address, u32 state)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sock *sk = (struct sock *)sk_address;

	if (!scratch)
		return 0;

	struct record *record = &scratch->record;
	struct totals *totals = ADD_SECTION(record, totals);

	read_totals(totals, sk, state, has_flag(sk, SOCK_DONE));
	read_queues(ADD_SECTION(record, queues), sk, state);

	s64 age_ns = age_of(find_walked_conn(sk), sk, totals, record->time_ns);

	*ADD_SECTION(record, vitals) =
		(struct vitals){ age_ns, READ(TCP_SOCK(sk)->mss_cache), READ(TCP_SOCK(sk)->snd_cwnd) };
	record->id.outcome.evidence |= loss_evidence(sk, totals->retransmits);
	if (record->id.outcome.evidence & EVIDENCE(LOSSY))
		add_loss(record, sk);
	return 0;
}

/* A hidden socket has no entry, and so is judged by its clocks alone. */
INLINE void judge_hidden(struct record *record, struct sock *sk, int state)
{
	u64 hindrance = find_hindrance((u64)sk, state) & ~EVIDENCE(HALF_CLOSED);

	if (hindrance && time_hindered((u64)sk, hindrance, record->time_ns) >= SETTINGS.tcp.stall_ns)
		record->id.outcome.evidence |= EVIDENCE(FAILED) | hindrance;
}

/* One lost SYN is common. */
INLINE void judge_attempt(struct record *record, struct sock *sk)
{
	u32 retries = READ(TCP_SOCK(sk)->total_retrans);

	record->flow = flow_of_attempt(own_isn(sk, ROLE_CLIENT));
	ADD_SECTION(record, queues)->retransmits = retries;
	if (retries > 1)
		record->id.outcome.evidence |= EVIDENCE(FAILED);
}

INLINE bool is_still_stalled(const struct conn *conn, struct sock *sk, u64 now)
{
	return is_stalled(conn, now, false) && !has_moved_on(&conn->stall, sk);
}

SUBPROGRAM int send_to_inventory(u32 slot)
{
	struct scratch *scratch = map_find(scratches, &slot);

	if (!scratch)
		return 0;

	struct record *record = &scratch->record;
	struct identity *id = &record->id;

	if (!netns_wanted(id->tuple.netns) || !owner_wanted(&id->owner, id->tuple.netns))
		id->outcome.evidence |= EVIDENCE(HIDDEN);
	else if (!ends_wanted(&id->tuple, record->translated.lport ? &record->translated : &id->tuple))
		id->outcome.evidence |= EVIDENCE(HIDDEN_BY_ADDRESS);
	complete_record(record);

	u64 length = *(volatile u64 *)&record->length & (ALL_SECTIONS_BYTES - 8);

	if (record->length >= ALL_SECTIONS_BYTES ||
	    bpf_ringbuf_output(MAP(inventory_ring), record, HEAD_BYTES + length, BPF_RB_NO_WAKEUP))
		COUNT(lost);
	return 0;
}

SUBPROGRAM int list_socket(u32 slot, u64 sk_address, u64 now)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sock *sk = (struct sock *)sk_address;
	int state = state_of(sk);

	if (!scratch || !is_in_table(sk, state))
		return 0;

	struct record *record = &scratch->record;

	/* In a recording, its later events have the same `conn`. */
	if (SETTINGS.ancestors && is_past_handshake(state))
		adopt_walked(sk_address, state);
	identify_socket(slot, sk_address, state, now);
	if (is_past_handshake(state)) {
		struct conn *conn = find_walked_conn(sk);

		record->flow = flow_of_socket(sk, record->id.outcome.role);
		add_figures(slot, sk_address, state);
		if (!conn)
			judge_hidden(record, sk, state);
		else if (is_still_stalled(conn, sk, now))
			describe_stall(slot, sk_address, false);
	} else if (state == TCP_SYN_SENT) {
		judge_attempt(record, sk);
	}
	return send_to_inventory(slot);
}

/* Of those whose close is yet to come. */
SUBPROGRAM int count_socket(u32 slot, u64 sk_address, u64 now)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sock *sk = (struct sock *)sk_address;
	int state = state_of(sk);

	if (!scratch || !is_past_handshake(state) || !is_in_table(sk, state))
		return 0;
	identify_socket(slot, sk_address, state, now);

	struct record *record = &scratch->record;
	struct identity *id = &record->id;
	struct conn *conn = find_walked_conn(sk);

	if (conn && conn->ended)
		return 0;
	if (conn && conn->stall.reported)
		id->outcome.evidence = EVIDENCE(FAILED) | conn->stall.evidence;
	if (!record_wanted(record))
		return 0;
	complete_record(record);
	mask_identity(id, MASK_SOCKETS);

	u64 *count = map_find_or_make(open_counts, id);

	if (count)
		++*count;
	else
		COUNT_FULL(OPEN_COUNTS);
	return 0;
}

#define TAKE_FOUND_SOCKETS(take) \
	WITH_RECORDS(0, FOR_FOUND_SOCKETS(take(slot_of(record), sk, bpf_ktime_get_ns())))

ON_REQUEST(list, TAKE_FOUND_SOCKETS(list_socket))
ON_REQUEST(count, TAKE_FOUND_SOCKETS(count_socket))
