/* Requests that a listener turns away because a queue is full. No tracepoint sees those. */
#pragma once
#include "drops.h"

DEFINE_EVIDENCE(SYN_QUEUE_FULL, 12);

struct full_queue {
	u32 depth;
	u32 limit;
	u32 somaxconn;
};
DEFINE_SECTION(full_queue, 6);

/* From the entry of tcp_conn_request to its return. Nothing else handles a SYN on that CPU then. */
struct pending_syn {
	struct sock *listener;
	struct sk_buff *skb;
	u64 suspicion; /* the evidence to give if the SYN is dropped */
	u32 listener_drops;
};
DEFINE_MAP(pending_syns, PERCPU_ARRAY, 1, u32, struct pending_syn);

INLINE u32 count_half_open(struct sock *listener)
{
	return READ(CONNECTION_SOCK(listener)->icsk_accept_queue.qlen.counter);
}

INLINE void report_full_queue(struct record *record, struct sock *listener, struct sk_buff *skb,
			      u64 evidence)
{
	struct packet *packet = &scratch_of(record)->packet;

	if (!read_packet(packet, skb))
		return;

	struct conn *conn = find_listener_conn(listener);
	struct net *net = net_of(listener);

	packet->tuple.netns = netns_number(net);
	packet->tunnelled = false;
	start_packet_record(record, packet, evidence | EVIDENCE(DROP_INBOUND));
	add_drop_site(slot_of(record), AS_NUMBER(skb), 0, false);
	if (conn)
		record->id.owner = conn->owner;
	set_peer(&record->peer, &record->id.owner, packet->tuple.netns);

	struct full_queue *queue = ADD_SECTION(record, full_queue);

	queue->depth = evidence == EVIDENCE(SYN_QUEUE_FULL) ? count_half_open(listener) :
							      READ(listener->sk_ack_backlog);
	queue->limit = READ(listener->sk_max_ack_backlog);
	queue->somaxconn = READ(net->core.sysctl_somaxconn);
	leave_evidence(record, packet);
	report_drop(record, packet);
}

/* With cookies on, a full SYN queue turns nothing away. Kernels differ on where "full" starts, so
 * this only suspects; the listener's drop counter confirms it at the return. */
INLINE void on_syn(struct sock *listener, struct sk_buff *skb)
{
	struct pending_syn *pending = map_single(pending_syns);
	struct net *net = net_of(listener);
	u32 half_open = count_half_open(listener);
	bool cookies = READ(net->ipv4.sysctl_tcp_syncookies);

	if (!pending)
		return;
	if (!cookies && half_open && half_open >= READ(listener->sk_max_ack_backlog))
		pending->suspicion = EVIDENCE(SYN_QUEUE_FULL);
	else if (accept_queue_full(listener))
		pending->suspicion = EVIDENCE(ACCEPT_QUEUE_FULL);
	else if (!cookies && half_open >= (u32)READ(net->ipv4.sysctl_max_syn_backlog) / 4 * 3)
		pending->suspicion = EVIDENCE(SYN_QUEUE_FULL);
	else
		pending->suspicion = 0;
	pending->listener = listener;
	pending->skb = skb;
	pending->listener_drops = READ(listener->sk_drops.counter);
}

INLINE void on_syn_handled(struct record *record)
{
	struct pending_syn *pending = map_single(pending_syns);

	if (!pending || !pending->suspicion)
		return;

	struct sock *listener = pending->listener;

	if ((u32)READ(listener->sk_drops.counter) != pending->listener_drops)
		report_full_queue(record, listener, pending->skb, pending->suspicion);
	pending->suspicion = 0;
}

/* The queue can also fill between the SYN and the last ACK. The IPv6 function passes IPv4 on. */
INLINE void on_last_ack(struct record *record, struct sock *listener, struct sk_buff *skb,
			u16 protocol)
{
	if (accept_queue_full(listener) && READ(skb->protocol) == __builtin_bswap16(protocol))
		report_full_queue(record, listener, skb, EVIDENCE(ACCEPT_QUEUE_FULL));
}

ON_ENTRY(tcp_conn_request, on_syn(PTR(2), PTR(3)))
ON_RETURN(tcp_conn_request, 4, WITH_RECORD(on_syn_handled(record)))
ON_ENTRY(tcp_v4_syn_recv_sock, WITH_RECORD(on_last_ack(record, PTR(0), PTR(1), ETH_P_IP)))
ON_ENTRY(tcp_v6_syn_recv_sock, WITH_RECORD(on_last_ack(record, PTR(0), PTR(1), ETH_P_IPV6)))
