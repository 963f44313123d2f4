/* Resets, and handshake segments that are sent again. */
#pragma once
#include "testimonies.h"

INLINE void emit_message(struct record *record, enum segment segment, u64 evidence, u32 retries)
{
	record->id.outcome.kind = KIND_MESSAGE;
	record->id.outcome.segment = segment;
	record->id.outcome.evidence = evidence;
	add_retries(record, retries);
	emit(record);
}

INLINE void report_message(struct record *record, struct conn *conn, struct sock *sk,
			   enum segment segment, u64 evidence, u32 retries)
{
	complete_tuple(record, conn, sk);
	if (!kind_wanted(KIND_MESSAGE))
		return;
	start_record(record, conn, KIND_MESSAGE, bpf_ktime_get_ns());
	emit_message(record, segment, evidence, retries);
}

INLINE void on_retransmit(struct record *record, struct sock *sk)
{
	if (state_of(sk) != TCP_SYN_SENT)
		return;

	struct conn *conn = find_conn(sk) ?: adopt(sk, TCP_SYN_SENT);

	if (!conn)
		return;

	u32 retries = READ(TCP_SOCK(sk)->total_retrans);

	conn->attempt.retries_seen = retries;
	conn->flow = flow_of_attempt(own_isn(sk, ROLE_CLIENT));
	if (learn_tuple(conn, sk)) {
		learn_translation(sk);
		emit_first_state(record, conn);
	}
	report_message(record, conn, sk, SEGMENT_SYN, EVIDENCE(SENT), retries);
	await_evidence(&conn->attempt, sk, conn->began_ns);
}

INLINE void on_syn_ack_resent(struct record *record, struct request_sock *request)
{
	struct sock *sk = (struct sock *)request;

	clear_record(record, bpf_ktime_get_ns());
	read_common_ends(&record->id.tuple, sk);
	record->id.tuple.netns = netns_of(sk);
	record->id.outcome.role = ROLE_SERVER;
	record->flow = flow_of_attempt(READ(((struct tcp_request_sock *)request)->rcv_isn));
	listener_owner(&record->id.owner, &record->id.tuple);
	emit_message(record, SEGMENT_SYN_ACK, EVIDENCE(SENT), READ(request->num_retrans) + 1);
}

INLINE void on_reset_received(struct record *record, struct sock *sk)
{
	int state = state_of(sk);
	struct conn *conn = state == TCP_CLOSE ? NULL : find_conn(sk) ?: adopt(sk, state);

	if (!conn || got_late_data(conn, sk, state))
		return;
	conn->reset_received = true;
	learn_flow(conn, sk);
	if (state == TCP_SYN_SENT)
		conn->flow = flow_of_attempt(own_isn(sk, ROLE_CLIENT));
	report_message(record, conn, sk, SEGMENT_RST, 0, 0);
}

/* A socket that aborts has no `skb`. A reply to a stray packet may have no `sk`, or a listener. */
INLINE void on_reset_sent(struct record *record, struct sock *sk, struct sk_buff *skb)
{
	struct conn *conn = sk ? find_conn(sk) : NULL;
	struct packet packet;

	if (!skb) {
		if (!conn && sk)
			conn = adopt(sk, TCP_ESTABLISHED);
		if (!conn)
			return;
		start_record(record, conn, KIND_MESSAGE, bpf_ktime_get_ns());
	} else {
		if (!read_packet(&packet, skb))
			return;
		packet.tuple.netns = sk ? netns_of(sk) : netns_of_packet(skb);
		start_packet_record(record, &packet, 0);
		if (record->id.outcome.segment == SEGMENT_SYN)
			record->id.outcome.role = ROLE_SERVER;
		if (conn) {
			record->id.owner = conn->owner;
			record->id.outcome.role = conn->role;
			record->conn = conn->tuple.rport ? conn->number : 0;
			record->flow = record->flow ?: conn->flow;
		}
	}
	emit_message(record, SEGMENT_RST, EVIDENCE(SENT), 0);
}

ON_TRACEPOINT(tcp_retransmit_skb, WITH_RECORD(on_retransmit(record, PTR(0))))
ON_TRACEPOINT(tcp_retransmit_synack, WITH_RECORD(on_syn_ack_resent(record, PTR(1))))
ON_TRACEPOINT(tcp_receive_reset, WITH_RECORD(on_reset_received(record, PTR(0))))
ON_TRACEPOINT(tcp_send_reset, WITH_RECORD(on_reset_sent(record, PTR(0), PTR(1))))
