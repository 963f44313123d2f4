/* What this host drops or turns away: rejects, and evidence for the client if it is local too. */
#pragma once
#include "conns.h"
#include "evidence.h"

#define CONNTRACK_DROP_DELAY_NS 50000000

/* From one hook to the next on the same CPU. A SYN is handled with softirqs off. */
struct pending_drop {
	u64 conntrack_full_ns;
	struct sock *listener;
	struct sk_buff *syn;
	u32 listener_drops;
	u32 sign;
};
DEFINE_MAP(pending_drops, PERCPU_ARRAY, 1, u32, struct pending_drop);

INLINE void start_packet_record(struct record *record, const struct packet *packet, u32 signs)
{
	struct identity *id = &record->id;

	ZERO(*record);
	record->time_ns = bpf_ktime_get_ns();
	id->place = packet->place;
	id->verdict.segment = segment_of(packet);
	id->verdict.signs = signs | (ip_version(&id->place.laddr) == 6 ? SIGN_IPV6 : 0);
	record->facts.attempt.address = id->place.laddr;
	record->facts.attempt.netns = id->place.netns;
	record->facts.attempt.port = id->place.lport;
}

/* The latest drop replaces earlier ones. An ICMP error that was sent for it joins the record. */
INLINE void leave_evidence(struct record *record, const struct packet *packet)
{
	struct verdict *verdict = &record->id.verdict;
	struct attempt *attempt = &record->facts.attempt;
	bool reply = verdict->segment == SEGMENT_SYN_ACK;
	struct evidence *evidence =
		evidence_for(reply ? packet->ack - 1 : packet->seq,
			     reply ? packet->place.lport : packet->place.rport, record->time_ns);

	if (!evidence)
		return;
	verdict->signs |= (evidence->signs & SIGN_ICMP) | (reply ? SIGN_DROP_OF_REPLY : 0);
	attempt->icmp_sender = evidence->attempt.icmp_sender;
	attempt->icmp_type = evidence->attempt.icmp_type;
	attempt->icmp_code = evidence->attempt.icmp_code;
	evidence->signs = verdict->signs;
	evidence->drop_reason = verdict->drop_reason;
	evidence->attempt = *attempt;
}

/* A dropped SYN or SYN-ACK is a message. A request that had arrived is also a reject. */
INLINE void report_drop(struct record *record)
{
	struct verdict *verdict = &record->id.verdict;
	bool inbound = verdict->signs & SIGN_DROP_INBOUND;
	bool server = inbound != (verdict->segment == SEGMENT_SYN_ACK);

	verdict->role = server ? ROLE_SERVER : ROLE_CLIENT;
	verdict->signs |= SIGN_FAILED | (inbound ? 0 : SIGN_SENT);
	if (server && !record->id.owner.flags)
		listener_owner(&record->id.owner, &record->id.place);
	if (kind_wanted(KIND_MESSAGE) && verdict->segment != SEGMENT_ACK) {
		verdict->kind = KIND_MESSAGE;
		emit(record);
	}
	if (server && inbound) {
		verdict->kind = KIND_REJECT;
		emit(record);
	}
}

INLINE u32 take_conntrack_sign(void)
{
	struct pending_drop *pending = map_single(pending_drops);

	if (!pending || !pending->conntrack_full_ns)
		return 0;

	u64 age_ns = bpf_ktime_get_ns() - pending->conntrack_full_ns;

	pending->conntrack_full_ns = 0;
	return age_ns < CONNTRACK_DROP_DELAY_NS ? SIGN_CONNTRACK_FULL : 0;
}

INLINE void on_drop(struct sk_buff *skb, u32 reason)
{
	bool by_netfilter = reason == SETTINGS.drop_netfilter;
	u32 signs = by_netfilter ? take_conntrack_sign() : 0;
	struct packet packet;
	struct record record;

	/* A bridge floods copies to hosts that the packet is not for, and a close purges its queues. */
	if (reason == SETTINGS.drop_other_host || reason == SETTINGS.drop_purge ||
	    !read_packet(&packet, skb))
		return;

	enum segment segment = segment_of(&packet);
	bool handshake = segment == SEGMENT_SYN || segment == SEGMENT_SYN_ACK;

	if (!handshake && (segment == SEGMENT_RST || !(by_netfilter || reason == SETTINGS.drop_neighbor)))
		return;

	bool inbound = READ(skb->skb_iif);
	struct sock *sk = READ(skb->sk);
	u8 state = state_of(sk);

	/* TCP frees a duplicate SYN without a reason, and a sniffer's copy is not the packet. */
	if (inbound && reason == SETTINGS.drop_not_specified)
		return;
	if (sk && state != TCP_NEW_SYN_RECV && state != TCP_TIME_WAIT && !as_tcp(sk))
		return;

	packet.place.netns = netns_of_packet(skb);
	start_packet_record(&record, &packet, signs | (inbound ? SIGN_DROP_INBOUND : 0));
	record.id.verdict.drop_reason = reason;
	leave_evidence(&record, &packet);
	if (!handshake)
		return;
	if (!inbound) {
		struct conn *conn = find_conn(sk);

		swap_ends(&record.id.place);
		if (conn) {
			record.conn = conn->number;
			record.id.owner = conn->owner;
		}
	}
	report_drop(&record);
}

INLINE void report_full_queue(struct sock *listener, struct sk_buff *skb, u32 sign)
{
	struct packet packet;
	struct record record;

	if (!read_packet(&packet, skb))
		return;

	struct conn *conn = find_listener_conn(listener);
	struct attempt *attempt = &record.facts.attempt;
	struct net *net = net_of(listener);

	packet.place.netns = READ(net->ns.inum);
	start_packet_record(&record, &packet, sign | SIGN_DROP_INBOUND);
	if (conn)
		record.id.owner = conn->owner;
	attempt->queue_depth = sign == SIGN_SYN_QUEUE_FULL ?
				       READ(CONNECTION_SOCK(listener)->icsk_accept_queue.qlen.counter) :
				       (int)READ(listener->sk_ack_backlog);
	attempt->queue_limit = READ(listener->sk_max_ack_backlog);
	attempt->somaxconn = READ(net->core.sysctl_somaxconn);
	if (record.id.verdict.segment == SEGMENT_SYN)
		leave_evidence(&record, &packet);
	report_drop(&record);
}

/* With cookies on, a full SYN queue turns nothing away. Kernels differ on where "full" starts, so
 * this only suspects; the listener's drop counter confirms it at the return. */
INLINE void on_syn(struct sock *listener, struct sk_buff *skb)
{
	struct pending_drop *pending = map_single(pending_drops);
	struct net *net = net_of(listener);
	u32 half_open = READ(CONNECTION_SOCK(listener)->icsk_accept_queue.qlen.counter);
	bool cookies = READ(net->ipv4.sysctl_tcp_syncookies);

	if (!pending)
		return;
	if (!cookies && half_open && half_open >= READ(listener->sk_max_ack_backlog))
		pending->sign = SIGN_SYN_QUEUE_FULL;
	else if (accept_queue_full(listener))
		pending->sign = SIGN_ACCEPT_QUEUE_FULL;
	else if (!cookies && half_open >= (u32)READ(net->ipv4.sysctl_max_syn_backlog) / 4 * 3)
		pending->sign = SIGN_SYN_QUEUE_FULL;
	else
		pending->sign = 0;
	pending->listener = listener;
	pending->syn = skb;
	pending->listener_drops = READ(listener->sk_drops.counter);
}

INLINE void on_syn_handled(void)
{
	struct pending_drop *pending = map_single(pending_drops);

	if (!pending || !pending->sign)
		return;

	struct sock *listener = pending->listener;

	if ((u32)READ(listener->sk_drops.counter) != pending->listener_drops)
		report_full_queue(listener, pending->syn, pending->sign);
	pending->sign = 0;
}

/* The queue can also fill between the SYN and the last ACK. The IPv6 function passes IPv4 on. */
INLINE void on_last_ack(struct sock *listener, struct sk_buff *skb, u16 protocol)
{
	if (accept_queue_full(listener) && READ(skb->protocol) == __builtin_bswap16(protocol))
		report_full_queue(listener, skb, SIGN_ACCEPT_QUEUE_FULL);
}

/* Conntrack tries to evict only when its table is full, and drops the packet if it cannot. */
INLINE void on_conntrack_eviction(u8 made_room)
{
	struct pending_drop *pending = map_single(pending_drops);

	if (pending && !made_room)
		pending->conntrack_full_ns = bpf_ktime_get_ns();
}
