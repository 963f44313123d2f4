/* What keeps an open connection from making progress, and since when. All of it is read from the
 * socket as it is now, so it is as good for one that is older than the tracer. */
#pragma once
#include "sockets.h"

/* A peer answers few probes a second, so it may leave the first ones unanswered. */
#define UNANSWERED_PROBES 3
#define SMALLEST_FULL_SEGMENT 512

DEFINE_EVIDENCE(ZERO_WINDOW, 34); /* it has data to send, and the peer has no room */
DEFINE_EVIDENCE(NO_ACK, 35);      /* what it sends again goes unanswered */
DEFINE_EVIDENCE(NOT_READING, 36); /* it has no room, as its application has left data unread */
DEFINE_EVIDENCE(HOLE, 37);        /* it has received data beyond some that is missing */
DEFINE_EVIDENCE(HALF_CLOSED, 38); /* it is in CLOSE_WAIT, with nothing to send */
DEFINE_EVIDENCE(SHORT_TAIL, 39);  /* full segments are missing, and a short one after them arrived */
DEFINE_EVIDENCE(UNROUTED, 48);    /* its last try to send found no route */
#define CANNOT_SEND (EVIDENCE(ZERO_WINDOW) | EVIDENCE(NO_ACK))

/* A hindrance that is being watched. It is a stall once it has lasted for --stall. */
struct stall {
	u64 evidence; /* 0 if there is none */
	u64 since_ns;
	u64 seen_ns;  /* when it was first seen */
	u32 progress; /* the sequence number that it holds back */
	bool reported;
};

/* The bytes that the receiver lacks, and those that it has beyond them. */
struct hole {
	u32 missing;
	u32 beyond;
};

/* By the receiver's selective acknowledgement. All zeroes unless there is exactly one hole. */
INLINE struct hole find_hole(struct sock *sk, bool sending)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);
	/* The sender's copy of the blocks is filled from its end. */
	bool single = sending ? READ(tcp->sacked_out) && !READ(tcp->recv_sack_cache[2].end_seq) :
				READ(tcp->rx_opt.num_sacks) == 1;

	if (!single)
		return (struct hole){};

	u32 start = sending ? READ(tcp->recv_sack_cache[3].start_seq) :
			      READ(tcp->selective_acks[0].start_seq);
	u32 end = sending ? READ(tcp->recv_sack_cache[3].end_seq) :
			    READ(tcp->selective_acks[0].end_seq);
	s32 missing = start - (sending ? READ(tcp->snd_una) : READ(tcp->rcv_nxt));

	return missing > 0 && start ? (struct hole){ missing, end - start } : (struct hole){};
}

/* Ordinary loss can leave such a hole too. But then full segments have got through before. */
INLINE u64 short_tail_evidence(struct sock *sk, bool sending)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);
	struct hole hole = find_hole(sk, sending);
	u64 full = sending ? READ(tcp->mss_cache) : READ(tcp->advmss);
	u64 bytes = sending ? READ(tcp->bytes_acked) : READ(tcp->bytes_received);
	u64 segments = sending ? READ(tcp->delivered) : READ(tcp->data_segs_in);

	if (hole.missing < SMALLEST_FULL_SEGMENT || hole.beyond >= full || hole.beyond >= hole.missing)
		return 0;
	return bytes <= segments * full / 2 ? EVIDENCE(SHORT_TAIL) : 0;
}

/* Whether the peer has been told to send no more, or what it sends finds no memory. */
INLINE bool has_no_room(struct sock *sk)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);

	return (s32)(READ(tcp->rcv_wup) + READ(tcp->rcv_wnd) - READ(tcp->rcv_nxt)) <= 0 ||
	       READ(sk->sk_backlog.rmem_alloc.counter) >= READ(sk->sk_rcvbuf);
}

/* A socket that has retransmitted for some seconds forgets its route after each try, to look for a
 * better one. If that search fails, the kernel clears the route's capabilities too. */
INLINE bool has_no_route(struct sock *sk)
{
	if (READ(CONNECTION_SOCK(sk)->icsk_retransmits))
		return !READ(sk->sk_route_caps);
	return !READ(sk->sk_dst_cache);
}

/* For a socket in `state`, whose handshake is over. An idle one has no hindrance, even with data
 * unread; nor has one that waits only for the ACK of its FIN. */
SUBPROGRAM u64 find_hindrance(u64 sk_address, u32 state)
{
	struct sock *sk = (struct sock *)sk_address;
	struct tcp_sock *tcp = TCP_SOCK(sk);

	if (READ(tcp->write_seq) - READ(tcp->snd_una) > fin_queued(state)) {
		u8 probes = READ(CONNECTION_SOCK(sk)->icsk_probes_out);

		if (!READ(tcp->snd_wnd) && probes < UNANSWERED_PROBES)
			return EVIDENCE(ZERO_WINDOW);
		/* A segment that could not even leave is tried again as a probe. */
		if (probes || READ(CONNECTION_SOCK(sk)->icsk_retransmits))
			return EVIDENCE(NO_ACK) |
			       (has_no_route(sk) ? EVIDENCE(UNROUTED) : short_tail_evidence(sk, true));
		if (state == TCP_CLOSE_WAIT)
			return 0;
	}
	if (state == TCP_CLOSE_WAIT)
		return READ(sk->sk_socket) ? EVIDENCE(HALF_CLOSED) : 0;
	if (has_flag(sk, SOCK_DONE)) /* the peer has sent all that it will */
		return 0;
	if (READ(tcp->rcv_nxt) != READ(tcp->copied_seq) && has_no_room(sk))
		return EVIDENCE(NOT_READING);
	if (READ(tcp->out_of_order_queue.rb_node))
		return EVIDENCE(HOLE) | short_tail_evidence(sk, false);
	return 0;
}

INLINE u64 shorter(u64 a_ns, u64 b_ns)
{
	return a_ns < b_ns ? a_ns : b_ns;
}

/* For a time that the kernel keeps in microseconds, and may have set since `now` was read. */
INLINE u64 ns_since_us(u64 then_us, u64 now)
{
	return now - shorter(then_us * 1000, now);
}

/* How long the hindrance has lasted, at least. No one clock of the socket's says, but each of
 * these starts again with progress, or with the hindrance itself. */
SUBPROGRAM u64 time_hindered(u64 sk_address, u64 hindrance, u64 now)
{
	struct tcp_sock *tcp = (struct tcp_sock *)sk_address;

	if (hindrance & CANNOT_SEND)
		return shorter(ns_since(READ(tcp->chrono_start)),
			       ns_since_us(READ(tcp->delivered_mstamp), now));

	u64 since_data = ns_since(READ(CONNECTION_SOCK(tcp)->icsk_ack.lrcvtime));

	if (hindrance & EVIDENCE(NOT_READING))
		return shorter(since_data, ns_since_us(READ(tcp->rcvq_space.time), now));
	return shorter(since_data, ns_since(READ(tcp->rcv_tstamp)));
}

INLINE u32 progress_against(struct sock *sk, u64 hindrance)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);

	if (hindrance & CANNOT_SEND)
		return READ(tcp->snd_una);
	if (hindrance & EVIDENCE(NOT_READING))
		return READ(tcp->copied_seq);
	return hindrance & EVIDENCE(HOLE) ? READ(tcp->rcv_nxt) : READ(tcp->write_seq);
}

INLINE bool has_moved_on(const struct stall *stall, struct sock *sk)
{
	return stall->evidence && progress_against(sk, stall->evidence) != stall->progress;
}

/* Brings what was last seen, or all zeroes, up to date. One that has been reported stays until it
 * has moved on. */
INLINE void update_stall(struct stall *stall, struct sock *sk, int state, u64 now)
{
	u64 found = find_hindrance((u64)sk, state), known = stall->evidence;
	bool moved = has_moved_on(stall, sk);
	bool same = found & known || (found & CANNOT_SEND && known & CANNOT_SEND);

	if (!moved && same)
		stall->evidence = found;
	if (!moved && (same || stall->reported))
		return;
	*stall = (struct stall){ .evidence = found, .since_ns = now, .seen_ns = now };
	if (!found)
		return;
	stall->progress = progress_against(sk, found);
	if (!moved)
		stall->since_ns -= shorter(time_hindered((u64)sk, found, now), now);
}
