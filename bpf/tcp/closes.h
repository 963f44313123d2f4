/* The record of a close, with all the evidence on how the connection ended. */
#pragma once
#include "resets.h"

/* Adds what may have made the network, and not the peer, end the connection. */
OUT_OF_LINE void add_path_evidence(struct record *record, struct sock *sk, u64 idle_ns)
{
	u64 evidence = record->id.outcome.evidence, now = record->time_ns;
	bool reset = evidence & EVIDENCE(RESET_RECEIVED);
	struct fate *fate = find_unheard_drop(sk, reset || evidence & EVIDENCE(UNACKED), now);
	/* With nothing acknowledged since, this is when the first of what is in flight was sent. */
	u64 waited_ns = now - READ(TCP_SOCK(sk)->delivered_mstamp) * 1000;

	if (evidence & EVIDENCE(UNACKED) && idle_ns > waited_ns)
		ADD_SECTION(record, silence)->before_write_ns = idle_ns - waited_ns;
	/* A reset may answer the packet that was dropped, or come as a full queue has given up. */
	if (fate &&
	    (!reset || of_same_packet(fate, now) || fate->evidence & EVIDENCE(ACCEPT_QUEUE_FULL)))
		add_fate(record, fate);
}

/* Most connections are brief and answered, or are closed by their client. */
INLINE void add_answer_evidence(struct record *record, const struct conn *conn, struct sock *sk,
				const struct totals *totals)
{
	u64 key = testimony_key(conn->flow, ROLE_SERVER);
	bool by_server = conn->closer == CLOSER_REMOTE, answered = totals->bytes_received;
	bool brief = is_brief(conn);
	bool may_have_testified = by_server && (!brief || any_testimony_since(conn->opened_jiffies));
	struct testimony *servers = may_have_testified ? map_find(testimonies, &key) : NULL;

	if (!brief || servers || (by_server && !answered))
		judge_answer(slot_of(record), (u64)sk, totals->bytes_sent, answered,
			     servers ? servers->outcome.evidence : 0);
}

/* `trouble` is that of trouble_evidence(). Gives whether it failed. */
INLINE bool report_close(struct record *record, struct conn *conn, struct sock *sk, int old, int new,
			 u64 trouble, u64 now)
{
	struct outcome *outcome = &record->id.outcome;

	start_record(record, conn, KIND_CLOSE, now);
	record->elapsed_ns = since(conn->opened_ns, now);
	outcome->evidence = trouble;
	if (conn->closer ? conn->closer == CLOSER_LOCAL : !conn->reset_received)
		outcome->evidence |= EVIDENCE(CLOSED_LOCALLY);

	struct totals *totals = ADD_SECTION(record, totals);
	bool failed = judge_ending(outcome, totals, conn, sk, old, new);
	bool lost_nothing = !trouble && !outcome->error &&
			    !(outcome->evidence & (EVIDENCE(UNREAD) | EVIDENCE(UNACKED)));

	if (trouble & EVIDENCE(DIED))
		describe_death(slot_of(record));
	if (trouble & EVIDENCE(GAVE_UP))
		describe_stall(slot_of(record), (u64)sk, false);
	else if (outcome->error && !(outcome->evidence & EVIDENCE(LATE_DATA)))
		add_path_evidence(record, sk, totals->idle_ns);
	else if (conn->role == ROLE_CLIENT && lost_nothing)
		add_answer_evidence(record, conn, sk, totals);
	if (outcome->evidence & EVIDENCE(LOSSY))
		add_loss(record, sk);
	if (failed)
		judge_harm(slot_of(record), (u64)sk, sizeof(struct section_head),
			   other_ends_key(testimony_key(conn->flow, conn->role)), conn->peer.netns);
	emit(record);
	return failed;
}
