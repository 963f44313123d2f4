/* How an established connection ended. Read at the change to CLOSE, before any reset is sent; or
 * as its application leaves, if that is a failure already. */
#pragma once
#include "answers.h"
#include "losses.h"

DEFINE_EVIDENCE(ORPHANED, 2); /* no application was there to get the errno */
DEFINE_EVIDENCE(CLOSED_LOCALLY, 15);
DEFINE_EVIDENCE(NOT_ACCEPTED, 18);
DEFINE_EVIDENCE(UNREAD, 19);    /* the application closed with data unread */
DEFINE_EVIDENCE(LINGER, 20);    /* SO_LINGER is set to zero */
DEFINE_EVIDENCE(UNACKED, 21);   /* data or a FIN was not acknowledged */
DEFINE_EVIDENCE(KEEPALIVE, 22); /* SO_KEEPALIVE is on */
DEFINE_EVIDENCE(LATE_DATA, 23); /* data arrived after this end closed */

struct totals {
	u64 bytes_sent;
	u64 bytes_received;
	s64 rtt_ns;
	u64 idle_ns;
	u32 unacked_bytes;
	u32 unread_bytes;
	u32 retransmits;
};
DEFINE_SECTION(totals, 3);

/* How long the connection had been idle when it sent what was never acknowledged. */
struct silence {
	u64 before_write_ns;
};
DEFINE_SECTION(silence, 18);

/* What an end that fails leaves for the other end's event: see testimonies.h. */
struct testimony {
	struct outcome outcome;
	struct peer owner;
	struct tuple tuple;
	u64 time_ns;
	u32 inode;
	u32 unread_bytes;
	u32 signal;
	u32 bytes_received;
};
/* By testimony_key(). One that a SYN has met is also under its tuple's key. */
DEFINE_MAP(testimonies, LRU_HASH, 1 << 13, u64, struct testimony);

/* When the last was left, in jiffies. */
DEFINE_MAP(last_testimony, ARRAY, 1, u32, u64);

/* A look-up is slow, and while a brief connection lasts there is seldom any testimony at all. */
INLINE bool any_testimony_since(u32 jiffies)
{
	u64 *last = map_single(last_testimony);

	return last && (u32)*last - jiffies <= (u32)bpf_jiffies64() - jiffies;
}

INLINE u64 testimony_key(u64 flow, enum role role)
{
	return flow * 2 + (role == ROLE_SERVER);
}

INLINE u64 other_ends_key(u64 key)
{
	return key ^ 1;
}

/* Data for a socket that is closed for reading makes the kernel act as if a reset had come. */
INLINE bool got_late_data(const struct conn *conn, struct sock *sk, int state)
{
	return (state == TCP_FIN_WAIT1 || state == TCP_FIN_WAIT2) && conn->data_segments_at_close &&
	       READ(TCP_SOCK(sk)->data_segs_in) + 1 != conn->data_segments_at_close;
}

INLINE void note_closer(struct conn *conn, struct sock *sk, int old, int new)
{
	if (new == TCP_FIN_WAIT1 && READ(sk->sk_shutdown) & RCV_SHUTDOWN)
		conn->data_segments_at_close = READ(TCP_SOCK(sk)->data_segs_in) + 1; /* never 0 */
	if (conn->role == ROLE_CLIENT && old == TCP_ESTABLISHED) {
		conn->fin_jiffies = bpf_jiffies64();
		if (!is_brief(conn))
			note_last_writer((u64)sk);
	}
	if (conn->closer)
		return;
	if (old == TCP_CLOSE_WAIT || old == TCP_LAST_ACK || new == TCP_CLOSE_WAIT)
		conn->closer = CLOSER_REMOTE;
	else if (fin_queued(old) || new == TCP_FIN_WAIT1)
		conn->closer = CLOSER_LOCAL;
}

INLINE void read_totals(struct totals *totals, struct sock *sk, int old, bool fin_received)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);
	/* A FIN takes a sequence number, but is no byte. */
	s32 unacked = READ(tcp->write_seq) - READ(tcp->snd_una) - fin_queued(old);
	s32 unread = READ(tcp->rcv_nxt) - READ(tcp->copied_seq) - fin_received;

	totals->retransmits = READ(tcp->total_retrans);
	totals->bytes_sent = READ(tcp->bytes_sent);
	if (totals->retransmits)
		totals->bytes_sent -= READ(tcp->bytes_retrans);
	totals->bytes_received = READ(tcp->bytes_received) - fin_received;
	totals->unacked_bytes = unacked > 0 ? unacked : 0;
	totals->unread_bytes = unread > 0 ? unread : 0;
	totals->rtt_ns = (READ(tcp->srtt_us) >> 3) * 1000ll ?: -1;

	/* Data that was never acknowledged does not end a silence: it is what finds the peer gone. */
	u32 now = bpf_jiffies64();
	u32 since_received = now - READ(CONNECTION_SOCK(sk)->icsk_ack.lrcvtime);
	u32 since_sent = now - (unacked > 0 ? READ(tcp->rcv_tstamp) : READ(tcp->lsndtime));

	totals->idle_ns = jiffies_to_ns(since_received < since_sent ? since_received : since_sent);
}

/* Whether this end cut the connection short, given that the socket has no error. */
INLINE bool aborted(struct sock *sk, int old, bool fin_received, bool orphaned)
{
	if (old == TCP_FIN_WAIT2)
		return !fin_received && !orphaned;
	return !fin_queued(old) || READ(TCP_SOCK(sk)->write_seq) != READ(TCP_SOCK(sk)->snd_una);
}

INLINE u64 evidence_of_failure(const struct totals *totals, struct sock *sk, int old)
{
	u64 evidence = EVIDENCE(FAILED);

	if (totals->unacked_bytes || (fin_queued(old) && old != TCP_FIN_WAIT2))
		evidence |= EVIDENCE(UNACKED);
	if (totals->unread_bytes && READ(sk->sk_shutdown) == SHUTDOWN_MASK)
		evidence |= EVIDENCE(UNREAD);
	if (has_flag(sk, SOCK_LINGER) && !READ(sk->sk_lingertime))
		evidence |= EVIDENCE(LINGER);
	if (has_flag(sk, SOCK_KEEPOPEN))
		evidence |= EVIDENCE(KEEPALIVE);
	return evidence;
}

/* Fills in the outcome and the totals, and gives whether it failed. `conn` may be NULL. The outcome
 * has any evidence of trouble_evidence() already. */
INLINE bool judge_ending(struct outcome *outcome, struct totals *totals, const struct conn *conn,
			 struct sock *sk, int old, int new)
{
	unsigned long flags = READ(sk->__sk_common.skc_flags);
	bool fin_received = flags >> SOCK_DONE & 1, orphaned = flags >> SOCK_DEAD & 1;
	int error = READ(sk->sk_err);

	read_totals(totals, sk, old, fin_received);
	outcome->evidence |= loss_evidence(sk, totals->retransmits);
	if (outcome->evidence & (EVIDENCE(DIED) | EVIDENCE(GAVE_UP)))
		outcome->evidence |= EVIDENCE(FAILED);
	if (new != TCP_CLOSE || (!error && !aborted(sk, old, fin_received, orphaned)))
		return outcome->evidence & EVIDENCE(FAILED);
	outcome->error = error;
	outcome->old_state = old;
	outcome->evidence |= evidence_of_failure(totals, sk, old);
	if (!READ(sk->sk_socket))
		outcome->evidence |= EVIDENCE(ORPHANED) | (orphaned ? 0 : EVIDENCE(NOT_ACCEPTED));
	if (conn && conn->reset_received) {
		outcome->evidence |= EVIDENCE(RESET_RECEIVED);
		if (!totals->unacked_bytes)
			outcome->evidence &= ~EVIDENCE(UNACKED);
	} else if (conn && error == ECONNRESET && got_late_data(conn, sk, old)) {
		outcome->evidence |= EVIDENCE(LATE_DATA) | disorder_evidence(sk);
	}
	return true;
}
