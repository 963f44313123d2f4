/* The join: what befell a packet anywhere on this kernel, kept for the socket that sent it. */
#pragma once
#include "packets.h"

/* A reset explains itself by a drop only if it answers that packet, not one resent a second later. */
#define RESET_DELAY_NS 500000000

/* These survive DNAT and most SNAT, and tell apart equal tuples in two namespaces. */
struct evidence_key {
	u32 seq;
	u32 sender_port;
};

struct evidence {
	u64 time_ns;
	u32 signs;
	u32 drop_reason;
	struct attempt attempt;
};

/* A socket has no port or sequence number yet at SYN_SENT, so any packet's fate is kept for a
 * while. From its first retry a connect has an entry in `awaited`, which no flood can push out. */
DEFINE_MAP(recent_evidence, LRU_HASH, 1 << 12, struct evidence_key, struct evidence);
DEFINE_MAP(awaited, HASH, 1 << 14, struct evidence_key, struct evidence);

INLINE struct evidence *find_evidence(struct evidence_key *key)
{
	return map_find(awaited, key) ?: map_find(recent_evidence, key);
}

INLINE struct evidence *evidence_for(u32 seq, u16 sender_port, u64 now)
{
	struct evidence_key key = { seq, sender_port };
	struct evidence *evidence = find_evidence(&key) ?: map_make(recent_evidence, &key, BPF_NOEXIST);

	if (evidence)
		evidence->time_ns = now;
	return evidence;
}

INLINE void await_evidence(struct sock *sk, u16 lport)
{
	struct evidence_key key = { READ(TCP_SOCK(sk)->snd_una), lport };
	void *so_far = map_find(recent_evidence, &key) ?: map_single(blank);

	if (so_far)
		map_store(awaited, &key, so_far, BPF_NOEXIST);
}

INLINE void forget_evidence(struct evidence_key *key)
{
	map_delete(awaited, key);
	map_delete(recent_evidence, key);
}

/* Moves what is known of a connect's SYN into its record. */
INLINE void take_handshake_evidence(struct record *record, struct sock *sk)
{
	struct verdict *verdict = &record->id.verdict;
	u32 first_seq = READ(TCP_SOCK(sk)->snd_una) - READ(TCP_SOCK(sk)->bytes_acked);
	struct evidence_key key = { first_seq, record->id.place.lport };
	struct evidence *evidence = find_evidence(&key);

	if (!evidence)
		return;

	s64 age_ns = record->time_ns - evidence->time_ns;
	bool before_attempt = record->elapsed_ns && age_ns > (s64)record->elapsed_ns;

	if (!before_attempt && !(verdict->signs & SIGN_RESET_RECEIVED && age_ns > RESET_DELAY_NS)) {
		verdict->signs |= evidence->signs;
		verdict->drop_reason = evidence->drop_reason;
		record->facts.attempt = evidence->attempt;
	}
	forget_evidence(&key);
}

/* A retransmission starts at snd_una, and a keepalive probe one before. */
INLINE void take_timeout_evidence(struct record *record, struct sock *sk)
{
	struct verdict *verdict = &record->id.verdict;
	struct evidence_key key = { READ(TCP_SOCK(sk)->snd_una), record->id.place.lport };

	if (!(verdict->signs & SIGN_UNACKED))
		key.seq--;

	struct evidence *evidence = map_find(recent_evidence, &key);

	if (evidence) {
		verdict->signs |= evidence->signs;
		verdict->drop_reason = evidence->drop_reason;
		forget_evidence(&key);
	}
}

INLINE void note_icmp(const struct packet *offender, u8 type, u8 code, const struct address *sender)
{
	/* Redirects and path MTU messages end no connection. */
	bool is_error = ip_version(&offender->place.laddr) == 4 ?
				(type == 3 && code != 4) || type == 11 || type == 12 :
				type == 1 || type == 3 || type == 4;
	struct evidence *evidence =
		is_error ? evidence_for(offender->seq, offender->place.rport, bpf_ktime_get_ns()) : NULL;

	if (!evidence)
		return;
	evidence->signs |= SIGN_ICMP;
	evidence->attempt.icmp_type = type;
	evidence->attempt.icmp_code = code;
	if (sender)
		evidence->attempt.icmp_sender = *sender;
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
	struct place outer;

	if (!read_headers(&quoted, skb, READ(skb->data), 8))
		return;
	read_ip_header(&outer, network_header(skb));
	note_icmp(&quoted, READ(icmp[0]), READ(icmp[1]), &outer.raddr);
}
