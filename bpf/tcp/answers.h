/* Whether a client's connection ended while it waited for an answer.
 *
 * TCP does not know a request from a goodbye, an acknowledgement or a line of a log. So each test
 * here rules out a healthy look-alike, and what stays in doubt is healthy. docs/open.md lists them. */
#pragma once
#include "departures.h"

#define LONGEST_GOODBYE 48 /* bytes; enough for TLS's close_notify, or a QUIT within TLS */
#define LONGEST_ACK 24     /* of an application; the barest HTTP request is longer */
#define LONGEST_REQUEST 65536
#define WRITES_OF_A_REQUEST 3
#define FOREVER 0x7fffffffffffffff
#define DELAYED_ACK_NS 20000000 /* half of the least by which Linux delays one */

DEFINE_EVIDENCE(UNANSWERED, 43);
DEFINE_EVIDENCE(LEFT_REQUEST, 44); /* a server closed, and had sent nothing since a request came */
DEFINE_EVIDENCE(PEER_DIED, 45);

struct answer_wait {
	u64 waited_ns; /* from the last write to the first FIN */
};
DEFINE_SECTION(answer_wait, 24);

/* What a client cannot see of a server that closes at once: the size of what it had last read. */
INLINE u64 left_request_evidence(struct sock *sk)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);
	u32 unacknowledged = READ(tcp->rcv_nxt) - READ(tcp->rcv_wup);

	if (unacknowledged <= LONGEST_GOODBYE || role_of(sk) != ROLE_SERVER)
		return 0;
	/* A corked answer leaves only with the FIN. */
	return READ(tcp->write_seq) == READ(tcp->snd_nxt) ? EVIDENCE(LEFT_REQUEST) : 0;
}

/* For a client, at the first FIN, whose ACK will change the clocks. */
SUBPROGRAM int note_last_writer(u64 sk_address)
{
	struct sock *sk = (struct sock *)sk_address;
	struct tcp_sock *tcp = TCP_SOCK(sk);
	struct conn *conn = find_conn(sk);
	struct socket *socket = READ(sk->sk_socket);
	struct file *file = READ(socket->file);
	s32 after_reading = READ(tcp->lsndtime) - READ(CONNECTION_SOCK(sk)->icsk_ack.lrcvtime);
	u64 ack_ns = (READ(tcp->delivered_mstamp) - READ(tcp->first_tx_mstamp)) * 1000;

	if (!conn)
		return 0;
	/* Within one jiffy the order is not known. But an answer would have brought the ACK with it. */
	conn->wrote_last = after_reading > 0 || (!after_reading && ack_ns > jiffies_to_ns(2));
	/* Where no walk has seen it wait, it is enough that its reads could time out. */
	if (!conn->waiter && (READ(file->f_flags) & O_NONBLOCK || READ(sk->sk_rcvtimeo) != FOREVER))
		conn->waiter = WAITER_SOMEBODY;
	return 0;
}

/* For a client that has received nothing: whether all that it sent could be one request. */
INLINE bool sent_one_request(struct sock *sk, u64 bytes)
{
	struct tcp_sock *tcp = TCP_SOCK(sk);
	u32 segments = READ(tcp->data_segs_out) - READ(tcp->total_retrans);
	u32 after_opening = READ(tcp->lsndtime) - READ(CONNECTION_SOCK(sk)->icsk_ack.lrcvtime);
	u32 full_segments = bytes / (READ(tcp->mss_cache) ?: 1);

	if (bytes > LONGEST_REQUEST || segments > full_segments + WRITES_OF_A_REQUEST)
		return false;
	return segments <= 1 || jiffies_to_ns(after_opening) < BRIEF_NS;
}

/* For one that has had answers: whether it and the server took turns, with more than ACKs. */
INLINE bool took_turns(struct sock *sk, u64 bytes, u32 longest_ack)
{
	u64 sent = READ(TCP_SOCK(sk)->data_segs_out), received = READ(TCP_SOCK(sk)->data_segs_in);

	return sent <= 2 * received + 1 && bytes > sent * longest_ack;
}

INLINE u64 time_waited(const struct conn *conn, struct sock *sk)
{
	s32 waited = conn->fin_jiffies - READ(TCP_SOCK(sk)->lsndtime);

	return waited > 0 ? jiffies_to_ns(waited) : 0;
}

/* For a client's connection that the server closed. `servers` is the evidence that the server's end
 * left, if that is on this kernel. */
INLINE bool server_left_it(const struct conn *conn, struct sock *sk, u64 sent, bool answered,
			   u64 servers)
{
	bool died = servers & EVIDENCE(DIED);

	/* A read that finds the end of the stream takes the FIN. One who expects nothing makes none. */
	if (!sent || (!died && READ(TCP_SOCK(sk)->copied_seq) != READ(TCP_SOCK(sk)->rcv_nxt)))
		return false;
	if (!answered)
		return sent_one_request(sk, sent);

	/* A server closes at once after a goodbye. */
	bool waited = conn->wrote_last && (died || time_waited(conn, sk) >= BRIEF_NS);

	return (waited || servers & EVIDENCE(LEFT_REQUEST)) && took_turns(sk, sent, LONGEST_GOODBYE);
}

/* At the first FIN. The death of its server costs an idle connection nothing. */
INLINE bool was_in_use(const struct conn *conn, struct sock *sk)
{
	u32 since_received = conn->fin_jiffies - READ(CONNECTION_SOCK(sk)->icsk_ack.lrcvtime);

	return shorter(jiffies_to_ns(since_received), time_waited(conn, sk)) < SETTINGS.tcp.stall_ns;
}

/* Linux delays the ACK of a FIN, so that a server that is reading can close with it. An ACK that
 * comes late and alone shows one that is stuck. One that comes at once shows nothing. */
INLINE bool server_is_stuck(const struct conn *conn, struct sock *sk)
{
	u64 rtt_ns = READ(TCP_SOCK(sk)->rtt_min.s[0].v) * 1000ull;

	return conn->closer && !has_flag(sk, SOCK_DONE) &&
	       ns_since(conn->fin_jiffies) >= rtt_ns + DELAYED_ACK_NS;
}

/* For one that the client closed. */
INLINE bool client_gave_up(const struct conn *conn, struct sock *sk, u64 sent, bool answered)
{
	if (!sent || time_waited(conn, sk) < LONG_WAIT_NS)
		return false;
	if (answered)
		return conn->wrote_last && server_is_stuck(conn, sk) && took_turns(sk, sent, LONGEST_ACK);
	return sent_one_request(sk, sent) &&
	       (conn->waiter == WAITER_SOMEBODY || server_is_stuck(conn, sk));
}

/* Adds to the scratch's record, which is of a client's close that lost no data. */
SUBPROGRAM int judge_answer(u32 slot, u64 sk_address, u64 sent, u32 answered, u64 servers)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sock *sk = (struct sock *)sk_address;
	struct conn *conn = find_conn(sk);
	u64 evidence = 0;

	/* MPTCP may answer on another subflow. */
	if (is_null(scratch) || !conn || !scratch || !conn->fin_jiffies || is_subflow(sk))
		return 0;
	if (conn->closer == CLOSER_REMOTE ? server_left_it(conn, sk, sent, answered, servers) :
					    client_gave_up(conn, sk, sent, answered))
		evidence = EVIDENCE(UNANSWERED);
	if (servers & EVIDENCE(DIED) && (evidence || was_in_use(conn, sk)))
		evidence |= EVIDENCE(PEER_DIED);
	if (!evidence)
		return 0;
	scratch->record.id.outcome.evidence |= EVIDENCE(FAILED) | evidence;
	ADD_SECTION(&scratch->record, answer_wait)->waited_ns = time_waited(conn, sk);
	return 0;
}
