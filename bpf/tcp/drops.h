/* Packets that this host drops. Each gives a reject, and evidence for its sender if that is here. */
#pragma once
#include "evidence.h"

#define CONNTRACK_DROP_DELAY_NS 50000000

DEFINE_EVIDENCE(DROP_INBOUND, 9); /* the packet was dropped after arriving, not on its way out */
DEFINE_EVIDENCE(CONNTRACK_FULL, 13);
DEFINE_EVIDENCE(IPV6, 14);
DEFINE_EVIDENCE(SENT, 24); /* the message left this end, or was about to */

/* Where the packet was going when it was dropped, so after any DNAT. */
struct destination {
	struct address address;
	u32 netns;
	u16 port;
};
DEFINE_SECTION(destination, 5);

/* When conntrack last found its table full on this CPU. The packet's drop follows at once. */
DEFINE_MAP(conntrack_full_ns, PERCPU_ARRAY, 1, u32, u64);

INLINE void start_packet_record(struct record *record, const struct packet *packet, u64 evidence)
{
	struct identity *id = &record->id;

	clear_record(record, bpf_ktime_get_ns());
	id->tuple = packet->tuple;
	id->outcome.segment = segment_of(packet);
	id->outcome.evidence = evidence | (ip_version(&id->tuple.laddr) == 6 ? EVIDENCE(IPV6) : 0);

	struct destination *destination = ADD_SECTION(record, destination);

	destination->address = id->tuple.laddr;
	destination->netns = id->tuple.netns;
	destination->port = id->tuple.lport;
}

/* A dropped SYN or SYN-ACK is a message. A request that had arrived is also a reject. */
INLINE void report_drop(struct record *record)
{
	struct outcome *outcome = &record->id.outcome;
	bool inbound = outcome->evidence & EVIDENCE(DROP_INBOUND);
	bool server = inbound != (outcome->segment == SEGMENT_SYN_ACK);

	outcome->role = server ? ROLE_SERVER : ROLE_CLIENT;
	outcome->evidence |= EVIDENCE(FAILED) | (inbound ? 0 : EVIDENCE(SENT));
	if (server && !record->id.owner.flags)
		listener_owner(&record->id.owner, &record->id.tuple);
	if (kind_wanted(KIND_MESSAGE) && outcome->segment != SEGMENT_ACK) {
		outcome->kind = KIND_MESSAGE;
		emit(record);
	}
	if (server && inbound) {
		outcome->kind = KIND_REJECT;
		emit(record);
	}
}

INLINE u64 take_conntrack_evidence(void)
{
	u64 *full_ns = map_single(conntrack_full_ns);

	if (!full_ns || !*full_ns)
		return 0;

	u64 age_ns = bpf_ktime_get_ns() - *full_ns;

	*full_ns = 0;
	return age_ns < CONNTRACK_DROP_DELAY_NS ? EVIDENCE(CONNTRACK_FULL) : 0;
}

INLINE void on_drop(struct record *record, struct sk_buff *skb, u32 reason)
{
	bool by_netfilter = reason == DROP_REASON(netfilter_drop);
	u64 evidence = by_netfilter ? take_conntrack_evidence() : 0;
	struct packet packet;

	/* A bridge floods copies to hosts that the packet is not for, and a close purges its queues. */
	if (reason == DROP_REASON(otherhost) || reason == DROP_REASON(queue_purge) ||
	    !read_packet(&packet, skb))
		return;

	enum segment segment = segment_of(&packet);
	bool handshake = segment == SEGMENT_SYN || segment == SEGMENT_SYN_ACK;
	bool explains_timeout = by_netfilter || reason == DROP_REASON(neigh_failed);

	if (!handshake && (segment == SEGMENT_RST || !explains_timeout))
		return;

	bool inbound = READ(skb->skb_iif);
	struct sock *sk = READ(skb->sk);
	u8 state = state_of(sk);

	/* TCP frees a duplicate SYN without a reason, and a sniffer's copy is not the packet. */
	if (inbound && reason == DROP_REASON(not_specified))
		return;
	if (sk && state != TCP_NEW_SYN_RECV && state != TCP_TIME_WAIT && !as_tcp(sk))
		return;

	packet.tuple.netns = netns_of_packet(skb);
	start_packet_record(record, &packet, evidence | (inbound ? EVIDENCE(DROP_INBOUND) : 0));
	record->id.outcome.drop_reason = reason;
	leave_evidence(record, &packet);
	if (!handshake)
		return;
	if (!inbound) {
		struct conn *conn = find_conn(sk);

		swap_ends(&record->id.tuple);
		if (conn) {
			record->conn = conn->number;
			record->id.owner = conn->owner;
		}
	}
	report_drop(record);
}

/* Conntrack tries to evict only when its table is full, and drops the packet if it cannot. */
INLINE void on_conntrack_eviction(u8 made_room)
{
	u64 *full_ns = map_single(conntrack_full_ns);

	if (full_ns && !made_room)
		*full_ns = bpf_ktime_get_ns();
}

ON_TRACEPOINT(kfree_skb, WITH_RECORD(on_drop(record, PTR(0), ARG(2))))
ON_RETURN(early_drop, 2, on_conntrack_eviction(RESULT))
