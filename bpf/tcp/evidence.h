/* Joins what befell a packet, anywhere on this kernel, to the event of the socket that sent it. */
#pragma once
#include "conns.h"
#include "packets.h"

/* A packet that has left its socket meets its fate on this host within this time, unless it waits
 * for ARP or neighbour discovery. It is also far less than the time between two SYNs. */
#define TRANSIT_NS 250000000

DEFINE_EVIDENCE(DROP_OF_REPLY, 10); /* it was the SYN-ACK that was dropped */
DEFINE_EVIDENCE(ACCEPT_QUEUE_FULL, 11);

/* Drops that do not explain an attempt's failure, as a later SYN got past them. */
struct earlier_drops {
	u32 drops;
	u32 reason; /* of the last, or 0 for a full queue */
};
DEFINE_SECTION(earlier_drops, 10);

/* Where to note what befell a packet, or the packet that it answers. */
INLINE struct fate *fate_of(const struct packet *packet, bool reply, u64 now)
{
	u32 seq = reply ? packet->ack - 1 : packet->seq;
	struct sender sender = sender_of(packet, reply);
	struct attempt_key key = { seq, sender.port };
	struct fate *fate = map_find(awaited, &key);
	struct connector *last = map_single(last_connect);

	if (fate || !last)
		return fate;

	struct sock *sk = last->sk;
	struct conn *conn = READ(TCP_SOCK(sk)->snd_una) == seq ? find_conn(sk) : NULL;

	if (conn && conn->state == TCP_SYN_SENT && sent_by(sk, &sender, now))
		return await_evidence(&conn->attempt, sk, conn->began_ns) ?:
			       find_or_make_stray(seq, (struct sender){ .port = local_port(sk) });

	struct sock **known = map_find(awaited_sockets, &key.seq);

	if (known && *known && sent_by(*known, &sender, now)) {
		key.port = local_port(*known);
		fate = map_find(awaited, &key);
	}
	return fate ?: find_or_make_stray(seq, sender);
}

/* Whether the fate is that of the same packet as a drop or ICMP error now, not of an earlier try. */
INLINE bool of_same_packet(const struct fate *fate, u64 now)
{
	return (s64)(now - fate->time_ns) < TRANSIT_NS;
}

INLINE void add_icmp_error(struct record *record, const struct fate *fate)
{
	if (!(fate->evidence & EVIDENCE(ICMP)))
		return;
	record->id.outcome.evidence |= EVIDENCE(ICMP);
	*ADD_SECTION(record, icmp_error) = fate->icmp;
}

/* Keeps a drop's record, with its evidence and sections, for the packet's sender. It replaces any
 * earlier drop. If an ICMP error was sent for the packet, that joins the record. */
INLINE void leave_evidence(struct record *record, const struct packet *packet)
{
	struct outcome *outcome = &record->id.outcome;
	bool reply = outcome->segment == SEGMENT_SYN_ACK;
	struct fate *fate = fate_of(packet, reply, record->time_ns);

	if (reply)
		outcome->evidence |= EVIDENCE(DROP_OF_REPLY);
	if (!fate)
		return;

	/* Thousands of retries that are due at once overflow the CPU's queue of packets. That is a
	 * result of the first drop, and must not hide it. */
	if (!fate->drops || outcome->drop_reason != DROP_REASON(cpu_backlog)) {
		u64 icmp = of_same_packet(fate, record->time_ns) ? fate->evidence & EVIDENCE(ICMP) : 0;
		bool fits = record->length <= sizeof(fate->sections);

		fate->evidence = fits ? outcome->evidence | icmp : EVIDENCE(INCOMPLETE);
		fate->drop_reason = fits ? outcome->drop_reason : 0;
		fate->length = fits ? record->length : 0;
		bpf_probe_read_kernel(fate->sections, sizeof(fate->sections), record->sections);
		fate->hook = outcome->hook;
		fate->server = record->peer;
		fate->tuple = packet->tuple;
		if (!reply)
			swap_ends(&fate->tuple);
		add_icmp_error(record, fate);
	}
	fate->time_ns = record->time_ns;
	fate->drops++;
}

INLINE void add_fate(struct record *record, const struct fate *fate)
{
	record->id.outcome.evidence |= fate->evidence;
	record->id.outcome.hook = fate->hook;
	if (fate->server.netns && !record->peer.netns)
		record->peer = fate->server;
	record->id.outcome.drop_reason = fate->drop_reason;
	bpf_probe_read_kernel(section_at(record, record->length), sizeof(fate->sections),
			      fate->sections);
	record->length += fate->length;
	add_icmp_error(record, fate);
}

/* Whether a fate explains why a connect failed. It does not if a later SYN escaped it. */
INLINE bool explains_failure(const struct fate *fate, const struct record *record,
			     const struct attempt *attempt, struct sock *sk, u32 retries)
{
	const struct outcome *outcome = &record->id.outcome;
	u64 last_syn_ns = READ(TCP_SOCK(sk)->tcp_wstamp_ns);
	u64 transit_ns = fate->drop_reason == DROP_REASON(neigh_failed) ? NEIGHBOR_WAIT_NS : TRANSIT_NS;

	if (fate->time_ns >= last_syn_ns)
		return true;
	if (outcome->evidence & EVIDENCE(RESET_RECEIVED))
		return false;
	if (outcome->error && outcome->error != ETIMEDOUT)
		return fate->evidence & EVIDENCE(ICMP); /* the errno may be from an earlier error */
	/* Every earlier SYN was dropped, and the last is still on its way. */
	if (fate->drops >= retries && record->time_ns - last_syn_ns < transit_ns)
		return true;
	if (!fate->drops || retries == attempt->retries_seen)
		return false;
	/* The kernel ran no probe for the last SYN, so only those before it can be judged. */
	COUNT(gaps);
	return fate->drops > attempt->retries_seen;
}

/* Adds what is known of a connect's SYNs to its record. Any drop explains a late success. */
OUT_OF_LINE void add_handshake_evidence(struct record *record, const struct attempt *attempt,
					struct sock *sk, u32 retries)
{
	bool failed = record->id.outcome.evidence & EVIDENCE(FAILED);
	bool has_entry = attempt->key.port, ambiguous = has_entry && !known_through_nat(attempt, sk);
	u32 seq = READ(TCP_SOCK(sk)->snd_una) - READ(TCP_SOCK(sk)->bytes_acked);
	struct fate *fate = has_entry ? map_find(awaited, &attempt->key) : NULL;
	u64 since_ns = record->elapsed_ns ? record->time_ns - record->elapsed_ns : 0;

	if (fate && fate->time_ns)
		since_ns = fate->time_ns + 1;
	else
		fate = NULL; /* nothing has been written to it */
	if (!ambiguous) /* a stray with its number may be newer */
		fate = find_stray(sk, seq, since_ns) ?: fate;

	bool explains = fate && (!failed || explains_failure(fate, record, attempt, sk, retries));
	/* An attempt that got its entry in time relies on the strays only for its first SYN, which
	 * explains a late success but not a failure. */
	bool needs_strays = !has_entry || !failed || (attempt->found_no_room && !fate);
	bool incomplete = ambiguous || (needs_strays && strays_may_be_gone(attempt));

	if (!explains && incomplete)
		record->id.outcome.evidence |= EVIDENCE(INCOMPLETE);
	/* A SYN that was dropped shows where NAT had sent it so far. */
	if (fate && fate->tuple.lport && !record->translated.lport &&
	    !same_ends(&fate->tuple, &record->id.tuple))
		record->translated = fate->tuple;
	if (fate && (explains || incomplete))
		add_fate(record, fate);
	else if (fate && fate->drops)
		*ADD_SECTION(record, earlier_drops) =
			(struct earlier_drops){ fate->drops, fate->drop_reason };
}

/* The last drop of what an open connection has sent since its peer was last heard. A retransmission
 * starts at snd_una, and a keepalive probe one before. */
INLINE struct fate *find_unheard_drop(struct sock *sk, bool retransmitting, u64 now)
{
	u32 silence = (u32)bpf_jiffies64() - READ(TCP_SOCK(sk)->rcv_tstamp) + 1;
	s64 heard_ns = now - jiffies_to_ns(silence) - TRANSIT_NS;

	return find_stray(sk, READ(TCP_SOCK(sk)->snd_una) - !retransmitting,
			  heard_ns > 0 ? heard_ns : 0);
}

/* For a server whose SYN-ACK was sent again: the drop of the client's last ACK, or of the SYN-ACK. */
OUT_OF_LINE void add_late_accept_evidence(struct record *record, struct sock *sk)
{
	u32 seq = peer_isn(sk), next = seq + 1;
	struct fate *fate = map_find(strays, &next) ?: map_find(strays, &seq);

	/* A drop on the client's side of NAT has another port, and could as well be a stranger's. */
	if (fate && fate->drops && fate->sender.port == record->id.tuple.rport)
		add_fate(record, fate);
}

/* An ICMP error that comes while connect() still holds the socket does not end the attempt. IPv4
 * queues it, which wakes a poll, and the application takes its errno with SO_ERROR. */
OUT_OF_LINE void add_queued_icmp_error(struct record *record, struct sock *sk)
{
	struct sk_buff *skb = READ(sk->sk_error_queue.qlen) ? READ(sk->sk_error_queue.prev) : NULL;
	struct sock_extended_err *error = &((struct sock_exterr_skb *)&skb->cb)->ee;
	struct tcp_header *quoted = (void *)READ(skb->data);
	struct outcome *outcome = &record->id.outcome;
	bool untaken = READ(sk->sk_err_soft);
	u8 origin = READ(error->ee_origin);

	if (outcome->evidence & EVIDENCE(RESET_RECEIVED))
		return;
	if (untaken && !outcome->error)
		outcome->evidence |= EVIDENCE(ICMP);
	if ((origin != SO_EE_ORIGIN_ICMP && origin != SO_EE_ORIGIN_ICMP6) ||
	    __builtin_bswap32(READ(quoted->seq)) != own_isn(sk, ROLE_CLIENT))
		return;
	if (!outcome->error && !untaken)
		outcome->error = READ(error->ee_errno);
	outcome->evidence |= EVIDENCE(ICMP);
	read_ip_header(&scratch_of(record)->tuple, network_header(skb));
	*ADD_SECTION(record, icmp_error) = (struct icmp_error){
		scratch_of(record)->tuple.raddr, READ(error->ee_type), READ(error->ee_code) };
}

INLINE void note_icmp(const struct packet *offender, u8 type, u8 code, const struct address *sender)
{
	/* Redirects and path MTU messages end no connection. */
	bool is_error = ip_version(&offender->tuple.laddr) == 4 ?
				(type == 3 && code != 4) || type == 11 || type == 12 :
				type == 1 || type == 3 || type == 4;
	u64 now = bpf_ktime_get_ns();
	struct fate *fate = is_error ? fate_of(offender, false, now) : NULL;

	if (!fate)
		return;
	if (!of_same_packet(fate, now)) {
		fate->evidence = 0;
		fate->drop_reason = 0;
		fate->length = fate->hook = fate->server.netns = fate->tuple.lport = 0;
		ZERO(fate->icmp);
	}
	fate->time_ns = now;
	fate->evidence |= EVIDENCE(ICMP);
	fate->icmp.type = type;
	fate->icmp.code = code;
	if (sender)
		fate->icmp.sender = *sender;
}

INLINE void on_icmp_sent(struct sk_buff *offender, u8 type, u8 code)
{
	struct packet packet;

	if (read_packet(&packet, offender))
		note_icmp(&packet, type, code, NULL);
}

/* The ICMP header has been pulled, so the data starts with the packet that it quotes. */
INLINE void on_icmp_received(struct sk_buff *skb)
{
	const u8 *icmp = READ(skb->head) + READ(skb->transport_header);
	struct packet quoted;
	struct tuple outer;

	if (!read_headers(&quoted, skb, READ(skb->data), 8))
		return;
	read_ip_header(&outer, network_header(skb));
	note_icmp(&quoted, READ(icmp[0]), READ(icmp[1]), &outer.raddr);
}

ON_TRACEPOINT(icmp_send, on_icmp_sent(PTR(0), ARG(1), ARG(2)))
ON_ENTRY(tcp_v4_err, on_icmp_received(PTR(0)))
ON_ENTRY(tcp_v6_err, on_icmp_received(PTR(0)))
