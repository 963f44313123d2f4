/* Whether a reset cost anything. Health checks and TLS end healthy connections with one.
 *
 * Nothing that is sent is read, so sizes and the order of the last writes must tell. What stays in
 * doubt is a problem. docs/why.md has the rules in words. */
#pragma once
#include "endings.h"

#define LEAST_OF_TLS 256      /* bytes that a handshake moves in each direction */
#define LONGEST_GREETING 512  /* of a server that speaks first, as SSH and MySQL do */
#define LONGEST_CHECK 4096    /* the answer to a health check */
#define PERFTEST_GOODBYE 5    /* "done" and a zero */

DEFINE_EVIDENCE(NOTHING_LOST, 49);
DEFINE_EVIDENCE(PROBE, 50); /* it was made only to see whether it would work */
#define HARMLESS (EVIDENCE(NOTHING_LOST) | EVIDENCE(PROBE))
#define TROUBLE_BEFORE_RESET                                                                \
	(EVIDENCE(DIED) | EVIDENCE(GAVE_UP) | EVIDENCE(UNANSWERED) | EVIDENCE(PEER_DIED) | \
	 EVIDENCE(LOSSY) | EVIDENCE(ACCEPT_QUEUE_FULL))

/* The sizes of close_notify with the usual ciphers, alone and after HTTP/2's GOAWAY. */
INLINE bool is_tls_goodbye(u32 bytes)
{
	return bytes == 23 || bytes == 24 || bytes == 31 || bytes == 63 || bytes == 77;
}

INLINE bool could_be_tls(struct sock *sk, const struct totals *totals)
{
	return totals->bytes_sent >= LEAST_OF_TLS && totals->bytes_received >= LEAST_OF_TLS &&
	       READ(TCP_SOCK(sk)->data_segs_out) > 1 && READ(TCP_SOCK(sk)->data_segs_in) > 1;
}

/* perftest's two ends answer each message with one of its size. Then each writes a goodbye, and closes
 * without reading the other's. Which of them resets, and how, is a race. */
INLINE bool goodbyes_crossed(const struct totals *totals)
{
	return totals->bytes_sent == totals->bytes_received && totals->unread_bytes == PERFTEST_GOODBYE &&
	       totals->unacked_bytes <= PERFTEST_GOODBYE;
}

INLINE bool is_lately(u32 jiffies)
{
	return ns_since(jiffies) < BRIEF_NS;
}

/* Whether the client has written since the server last did. Within one jiffy, the turns are counted. */
INLINE bool request_is_open(struct sock *sk, const struct totals *totals, bool client)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);
	s32 later = READ(tcp->lsndtime) - READ(CONNECTION_SOCK(sk)->icsk_ack.lrcvtime);

	if (!totals->bytes_sent || !totals->bytes_received)
		return client ? totals->bytes_sent : totals->bytes_received;
	later = later ?: READ(tcp->data_segs_out) - READ(tcp->data_segs_in);
	return client ? later > 0 : later < 0;
}

/* A client that says nothing and leaves at once, from a server that greets it. */
INLINE bool is_probe(struct sock *sk, const struct outcome *outcome, const struct totals *totals)
{
	if (outcome->role == ROLE_SERVER)
		return !totals->bytes_received && totals->bytes_sent &&
		       totals->bytes_sent <= LONGEST_GREETING && outcome->error &&
		       is_lately(READ(CONNECTION_SOCK(sk)->icsk_ack.lrcvtime));
	if (totals->bytes_sent || totals->bytes_received > LONGEST_GREETING)
		return false;
	return outcome->evidence & (EVIDENCE(UNREAD) | EVIDENCE(LATE_DATA)) &&
	       is_lately(READ(TCP_SOCK(sk)->lsndtime));
}

/* For an end whose own close sent the reset. */
INLINE bool aborted_idle(struct sock *sk, const struct outcome *outcome, const struct totals *totals,
			 bool tls)
{
	bool client = outcome->role == ROLE_CLIENT;

	if (totals->unread_bytes && !(tls && is_tls_goodbye(totals->unread_bytes)))
		return false;
	if (totals->unacked_bytes && !(tls && is_tls_goodbye(totals->unacked_bytes)))
		return false;
	if (totals->unread_bytes || !request_is_open(sk, totals, client))
		return true;
	/* What looks like a request may be the client's goodbye. */
	return tls && (client ? is_lately(READ(TCP_SOCK(sk)->lsndtime)) : has_flag(sk, SOCK_DONE));
}

/* For a server whose client is on another host. A reset acknowledges nothing, so the answer to a
 * health check is still in flight as that comes. */
INLINE bool client_was_served(struct sock *sk, const struct totals *totals, bool tls)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);
	u32 read_at = READ(CONNECTION_SOCK(sk)->icsk_ack.lrcvtime);

	/* The reset answers a keepalive probe, or something that was written after the client's FIN. */
	if (READ(CONNECTION_SOCK(sk)->icsk_probes_out) || (totals->unacked_bytes && has_flag(sk, SOCK_DONE)))
		return false;
	if (totals->unacked_bytes && (totals->unacked_bytes > LONGEST_CHECK || !is_lately(read_at)))
		return false;
	if (tls && is_tls_goodbye(totals->unread_bytes))
		return true;
	return !totals->unread_bytes && (!request_is_open(sk, totals, false) ||
					 (tls && is_lately(READ(tcp->lsndtime))));
}

/* For an end that the other, on this kernel, has reset. */
INLINE bool lost_nothing_either(struct sock *sk, const struct outcome *outcome,
				const struct totals *totals, const struct testimony *theirs, bool tls)
{
	u32 undelivered = totals->bytes_sent - theirs->bytes_received;

	if (!(theirs->outcome.evidence & HARMLESS) || (undelivered && !(tls && is_tls_goodbye(undelivered))))
		return false;
	if (outcome->role == ROLE_SERVER || outcome->evidence & EVIDENCE(ORPHANED) ||
	    has_flag(sk, SOCK_DONE) || theirs->unread_bytes)
		return true;
	/* A client that still reads may have had only a part of its answer. */
	return !totals->unread_bytes && !(totals->bytes_received && is_waited_on(sk));
}

/* For an end that was reset from another host, or by an end that had closed in good order. */
INLINE bool was_reset_idle(struct sock *sk, const struct outcome *outcome, const struct totals *totals,
			   bool peer_is_here, bool tls)
{
	bool has_closed = outcome->evidence & EVIDENCE(ORPHANED), got_fin = has_flag(sk, SOCK_DONE);

	if (totals->unacked_bytes) {
		if (tls && is_tls_goodbye(totals->unacked_bytes) && (got_fin || fin_queued(outcome->old_state)))
			return true;
	} else if (has_closed && got_fin) {
		return true; /* the other end closed so long ago that its kernel has forgotten it */
	} else if (has_closed && tls && is_lately(READ(TCP_SOCK(sk)->lsndtime))) {
		return true; /* after a shutdown and then a close, late data looks like a reset */
	} else if (peer_is_here) {
		/* It has sent no reset, so something on the way did. That is not sure with data in flight:
		 * a socket answers that with a reset just before it leaves its testimony. */
		return false;
	}
	if (outcome->role == ROLE_SERVER)
		return client_was_served(sk, totals, tls);
	return has_closed && !totals->unacked_bytes && totals->bytes_received &&
	       (tls || !request_is_open(sk, totals, true));
}

/* Adds to the outcome of the scratch's record, which is of a failed close. `totals_at` is where the
 * totals are among its sections. */
SUBPROGRAM int judge_harm(u32 slot, u64 sk_address, u32 totals_at, u64 peers_key, u32 peer_is_here)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sock *sk = (struct sock *)sk_address;

	if (!scratch)
		return 0;

	struct outcome *outcome = &scratch->record.id.outcome;
	struct totals *totals = (struct totals *)section_at(&scratch->record, totals_at);
	u64 evidence = outcome->evidence;
	bool was_reset = outcome->error == ECONNRESET || outcome->error == EPIPE;
	bool tls = could_be_tls(sk, totals), harmless;

	if (outcome->drop_reason || (outcome->error && !was_reset) || evidence & TROUBLE_BEFORE_RESET)
		return 0;
	if (is_probe(sk, outcome, totals)) {
		outcome->evidence |= EVIDENCE(PROBE);
		return 0;
	}

	struct testimony *theirs = map_find(testimonies, &peers_key);

	if (tls && goodbyes_crossed(totals))
		harmless = true;
	else if (evidence & EVIDENCE(LATE_DATA)) /* the answer to its own goodbye; its size is not known */
		harmless = tls && is_lately(READ(TCP_SOCK(sk)->lsndtime));
	else if (was_reset && theirs && theirs->outcome.evidence & EVIDENCE(FAILED))
		harmless = lost_nothing_either(sk, outcome, totals, theirs, tls);
	else if (was_reset)
		harmless = was_reset_idle(sk, outcome, totals, peer_is_here, tls);
	else
		harmless = evidence & (EVIDENCE(LINGER) | EVIDENCE(UNREAD)) &&
			   !(evidence & EVIDENCE(NOT_ACCEPTED)) && aborted_idle(sk, outcome, totals, tls);
	if (harmless)
		outcome->evidence |= EVIDENCE(NOTHING_LOST);
	return 0;
}
