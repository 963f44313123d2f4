/* Resets, and handshake segments that are sent again. */
#pragma once
#include "drops.h"
#include "endings.h"

INLINE void emit_message(struct record *record, enum segment segment, u32 signs, u32 retries)
{
	record->id.verdict.kind = KIND_MESSAGE;
	record->id.verdict.segment = segment;
	record->id.verdict.signs = signs | (retries ? SIGN_RETRIED : 0);
	record->facts.attempt.retries = retries;
	emit(record);
}

INLINE void report_message(struct conn *conn, struct sock *sk, enum segment segment, u32 signs,
			   u32 retries)
{
	struct record record;

	place_conn(&record, conn, sk);
	if (!kind_wanted(KIND_MESSAGE))
		return;
	start_record(&record, conn, KIND_MESSAGE, bpf_ktime_get_ns());
	emit_message(&record, segment, signs, retries);
}

INLINE void on_retransmit(struct sock *sk)
{
	if (state_of(sk) != TCP_SYN_SENT)
		return;

	struct conn *conn = find_conn(sk) ?: adopt(sk, TCP_SYN_SENT);

	if (!conn)
		return;
	report_message(conn, sk, SEGMENT_SYN, SIGN_SENT, READ(TCP_SOCK(sk)->total_retrans));
	await_evidence(sk, conn->place.lport);
}

INLINE void on_syn_ack_resent(struct request_sock *request)
{
	struct sock *sk = (struct sock *)request;
	struct record record;

	ZERO(record);
	record.time_ns = bpf_ktime_get_ns();
	read_common_place(&record.id.place, sk);
	record.id.place.lport = READ(sk->__sk_common.skc_num);
	record.id.verdict.role = ROLE_SERVER;
	listener_owner(&record.id.owner, &record.id.place);
	emit_message(&record, SEGMENT_SYN_ACK, SIGN_SENT, READ(request->num_retrans) + 1);
}

INLINE void on_reset_received(struct sock *sk)
{
	int state = state_of(sk);
	struct conn *conn = state == TCP_CLOSE ? NULL : find_conn(sk) ?: adopt(sk, state);

	if (!conn || got_late_data(conn, sk, state))
		return;
	conn->reset_received = true;
	report_message(conn, sk, SEGMENT_RST, 0, 0);
}

/* A socket that aborts has no `skb`. A reply to a stray packet may have no `sk`, or a listener. */
INLINE void on_reset_sent(struct sock *sk, struct sk_buff *skb)
{
	struct conn *conn = sk ? find_conn(sk) : NULL;
	struct packet packet;
	struct record record;

	if (!skb) {
		if (!conn && sk)
			conn = adopt(sk, TCP_ESTABLISHED);
		if (!conn)
			return;
		start_record(&record, conn, KIND_MESSAGE, bpf_ktime_get_ns());
	} else {
		if (!read_packet(&packet, skb))
			return;
		packet.place.netns = sk ? netns_of(sk) : netns_of_packet(skb);
		start_packet_record(&record, &packet, 0);
		if (record.id.verdict.segment == SEGMENT_SYN)
			record.id.verdict.role = ROLE_SERVER;
		if (conn) {
			record.id.owner = conn->owner;
			record.id.verdict.role = conn->role;
			record.conn = conn->place.rport ? conn->number : 0;
		}
	}
	emit_message(&record, SEGMENT_RST, SIGN_SENT, 0);
}
