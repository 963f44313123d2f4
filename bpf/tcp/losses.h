/* Whether a connection lost so many segments that it was slow. */
#pragma once
#include "sockets.h"

/* A connection is lossy if so many segments, and one in so many, were lost. */
#define LOSSY_SEGMENTS 5
#define LOSSY_ONE_IN 20

/* In segments. A receiver knows only how many came out of order. */
struct loss {
	u32 sent;
	u32 resent;
	u32 received;
	u32 out_of_order;
};
DEFINE_SECTION(loss, 26);

/* A segment that the peer says it got twice was not lost, and one that has not got through yet may
 * be an outage's. */
INLINE u64 loss_evidence(struct sock *sk, u32 retransmits)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);

	if (retransmits < LOSSY_SEGMENTS)
		return 0;

	s64 lost = (s64)retransmits - READ(tcp->dsack_dups) -
		   READ(CONNECTION_SOCK(sk)->icsk_retransmits);

	return lost >= LOSSY_SEGMENTS && READ(tcp->bytes_retrans) &&
	       lost * LOSSY_ONE_IN >= READ(tcp->data_segs_out) ? EVIDENCE(LOSSY) : 0;
}

/* Segments can also overtake one another, so this only tells why data came late. */
INLINE u64 disorder_evidence(struct sock *sk)
{
	u64 out_of_order = READ(TCP_SOCK(sk)->rcv_ooopack);

	return out_of_order >= LOSSY_SEGMENTS &&
	       out_of_order * LOSSY_ONE_IN >= READ(TCP_SOCK(sk)->data_segs_in) ? EVIDENCE(LOSSY) : 0;
}

INLINE void add_loss(struct record *record, struct sock *sk)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);
	struct loss *loss = ADD_SECTION(record, loss);

	loss->sent = READ(tcp->data_segs_out);
	loss->resent = READ(tcp->total_retrans);
	loss->received = READ(tcp->data_segs_in);
	loss->out_of_order = READ(tcp->rcv_ooopack);
}
