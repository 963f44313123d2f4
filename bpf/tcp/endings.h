/* How an established connection ended. Read at the change to CLOSE, before any reset is sent. */
#pragma once
#include "conns.h"
#include "evidence.h"

INLINE bool fin_queued(int state)
{
	return state == TCP_FIN_WAIT1 || state == TCP_FIN_WAIT2 || state == TCP_CLOSING ||
	       state == TCP_LAST_ACK;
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
	if (conn->closed_by)
		return;
	if (old == TCP_CLOSE_WAIT || old == TCP_LAST_ACK || new == TCP_CLOSE_WAIT)
		conn->closed_by = SIGN_CLOSED_REMOTELY;
	else if (fin_queued(old) || new == TCP_FIN_WAIT1)
		conn->closed_by = SIGN_CLOSED_LOCALLY;
}

INLINE void read_totals(struct totals *totals, struct sock *sk, int old, bool fin_received)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);
	/* A FIN takes a sequence number, but is no byte. */
	s32 unacked = READ(tcp->write_seq) - READ(tcp->snd_una) - fin_queued(old);
	s32 unread = READ(tcp->rcv_nxt) - READ(tcp->copied_seq) - fin_received;

	totals->bytes_sent = READ(tcp->bytes_sent) - READ(tcp->bytes_retrans);
	totals->bytes_received = READ(tcp->bytes_received) - fin_received;
	totals->unacked_bytes = unacked > 0 ? unacked : 0;
	totals->unread_bytes = unread > 0 ? unread : 0;
	totals->retransmits = READ(tcp->total_retrans);
	totals->rtt_us = READ(tcp->srtt_us) >> 3;

	/* Data that was never acknowledged does not end a silence: it is what finds the peer gone. */
	u32 now = bpf_jiffies64();
	u32 since_received = now - READ(CONNECTION_SOCK(sk)->icsk_ack.lrcvtime);
	u32 since_sent = now - (unacked > 0 ? READ(tcp->rcv_tstamp) : READ(tcp->lsndtime));

	totals->idle_jiffies = since_received < since_sent ? since_received : since_sent;
}

/* Whether this end cut the connection short, given that the socket has no error. */
INLINE bool aborted(struct sock *sk, int old, bool fin_received, bool orphaned)
{
	if (old == TCP_FIN_WAIT2)
		return !fin_received && !orphaned;
	return !fin_queued(old) || READ(TCP_SOCK(sk)->write_seq) != READ(TCP_SOCK(sk)->snd_una);
}

INLINE u32 signs_of_failure(const struct totals *totals, struct sock *sk, int old)
{
	u32 signs = SIGN_FAILED;

	if (totals->unacked_bytes || (fin_queued(old) && old != TCP_FIN_WAIT2))
		signs |= SIGN_UNACKED;
	if (totals->unread_bytes && READ(sk->sk_shutdown) == SHUTDOWN_MASK)
		signs |= SIGN_UNREAD;
	if (has_flag(sk, SOCK_LINGER) && !READ(sk->sk_lingertime))
		signs |= SIGN_LINGER;
	if (has_flag(sk, SOCK_KEEPOPEN))
		signs |= SIGN_KEEPALIVE;
	return signs;
}

INLINE void report_close(struct record *record, struct conn *conn, struct sock *sk, int old, u64 now)
{
	struct verdict *verdict = &record->id.verdict;
	struct totals *totals = &record->facts.totals;
	unsigned long flags = READ(sk->__sk_common.skc_flags);
	bool fin_received = flags >> SOCK_DONE & 1, orphaned = flags >> SOCK_DEAD & 1;
	int error = READ(sk->sk_err);

	start_record(record, conn, KIND_CLOSE, now);
	record->elapsed_ns = since(conn->opened_ns, now);
	read_totals(totals, sk, old, fin_received);
	verdict->signs = conn->closed_by ?:
			 conn->reset_received ? SIGN_CLOSED_REMOTELY : SIGN_CLOSED_LOCALLY;

	if (error || aborted(sk, old, fin_received, orphaned)) {
		verdict->error = error;
		verdict->states = old << 4 | TCP_CLOSE;
		verdict->signs |= signs_of_failure(totals, sk, old);
		if (!READ(sk->sk_socket))
			verdict->signs |= SIGN_ORPHANED | (orphaned ? 0 : SIGN_NOT_ACCEPTED);
		if (conn->reset_received) {
			verdict->signs |= SIGN_RESET_RECEIVED;
			if (!totals->unacked_bytes)
				verdict->signs &= ~SIGN_UNACKED;
		} else if (error == ECONNRESET && got_late_data(conn, sk, old)) {
			verdict->signs |= SIGN_LATE_DATA;
		} else if (error) {
			take_timeout_evidence(record, sk);
		}
	}
	emit(record);
}
