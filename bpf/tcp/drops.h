/* Packets that this host drops. Each gives a reject, and evidence for its sender if that is here. */
#pragma once
#include "evidence.h"
#include "netfilter.h"
#include "old_sockets.h"
#include "origins.h"
#include "peers.h"
#include "reasons.h"
#include "tunnels.h"
#include "walk.h"

DEFINE_EVIDENCE(DROP_INBOUND, 9); /* the packet was dropped after arriving, not on its way out */
DEFINE_EVIDENCE(IPV6, 14);
DEFINE_EVIDENCE(SENT, 24); /* the message left this end, or was about to */

/* Where the packet was going when it was dropped, so after any DNAT. */
struct destination {
	struct address address;
	u32 netns;
	u16 port;
};
DEFINE_SECTION(destination, 5);

INLINE u64 flow_of_packet(const struct packet *packet)
{
	switch (segment_of(packet)) {
	case SEGMENT_SYN:
		return flow_of_attempt(packet->seq);
	case SEGMENT_SYN_ACK:
		return flow_of_attempt(packet->ack - 1);
	default:
		return 0;
	}
}

INLINE void start_packet_record(struct record *record, const struct packet *packet, u64 evidence)
{
	struct identity *id = &record->id;

	clear_record(record, bpf_ktime_get_ns());
	record->flow = flow_of_packet(packet);
	id->tuple = packet->tuple;
	id->outcome.segment = segment_of(packet);
	id->outcome.evidence = evidence | (ip_version(&id->tuple.laddr) == 6 ? EVIDENCE(IPV6) : 0);

	struct destination *destination = ADD_SECTION(record, destination);

	destination->address = id->tuple.laddr;
	destination->netns = id->tuple.netns;
	destination->port = id->tuple.lport;
}

/* A dropped SYN or SYN-ACK is a message. A request that had arrived, or was being forwarded, is also
 * a reject. */
INLINE void report_drop(struct record *record, const struct packet *packet)
{
	struct outcome *outcome = &record->id.outcome;
	bool inbound = outcome->evidence & EVIDENCE(DROP_INBOUND);
	bool server = inbound != (outcome->segment == SEGMENT_SYN_ACK);

	outcome->role = server ? ROLE_SERVER : ROLE_CLIENT;
	outcome->evidence |= EVIDENCE(FAILED) | (inbound ? 0 : EVIDENCE(SENT));
	record->peer.netns = 0;
	if (outcome->segment == SEGMENT_ACK) /* the last of the handshake, or the first with data */
		record->flow = flow_of(packet->seq - 1, packet->ack - 1);
	if (server && inbound)
		add_origin(slot_of(record));
	if (kind_wanted(KIND_MESSAGE) && outcome->segment != SEGMENT_ACK) {
		outcome->kind = KIND_MESSAGE;
		emit(record);
	}
	if (server && inbound) {
		outcome->kind = KIND_REJECT;
		emit(record);
	}
}

/* A bridge floods copies to hosts that the packet is not for, a close purges its queues, and a
 * sniffer has a copy. Where a function hook sees a full queue, that has reported it. */
INLINE bool is_no_loss(u32 reason)
{
	return reason == DROP_REASON(otherhost) || reason == DROP_REASON(queue_purge) ||
	       reason == DROP_REASON(packet_sock_error) ||
	       (SETTINGS.tcp.function_hooks && reason == DROP_REASON(tcp_listen_overflow));
}

/* The drops that can go on until an open connection times out. TCP's own are mostly of duplicates,
 * and a queue's are part of congestion control. */
INLINE bool explains_timeout(u32 reason)
{
	return reason == DROP_REASON(netfilter_drop) || reason == DROP_REASON(neigh_failed) ||
	       reason == DROP_REASON(tc_ingress) || reason == DROP_REASON(tc_egress) ||
	       reason == DROP_REASON(xdp) || reason == DROP_REASON(bpf_cgroup_egress) ||
	       reason == DROP_REASON(socket_filter) || reason == DROP_REASON(ip_rpfilter) ||
	       reason == DROP_REASON(ip_innoroutes) || reason == DROP_REASON(ip_inaddrerrors) ||
	       reason == DROP_REASON(pkt_too_big) || reason == DROP_REASON(tcp_listen_overflow) ||
	       (SETTINGS.tcp.infers_reasons && reason == DROP_REASON(socket_check));
}

/* Whether it is a raw or packet socket's own packet, or its copy. */
INLINE bool is_not_tcps(struct sock *sk, const struct packet *packet)
{
	u8 state = state_of(sk);
	u16 family = READ(sk->__sk_common.skc_family);

	if (!family || state == TCP_NEW_SYN_RECV || state == TCP_TIME_WAIT)
		return false; /* a tap's socket has no family */
	return packet->tunnelled ? family != AF_INET && family != AF_INET6 : !as_tcp(sk);
}

/* A tunnel or a veth forgets the device that a packet came by. Then it is this namespace's own only
 * if its socket is here; a SYN-ACK with a cookie has none. */
INLINE bool came_from_elsewhere(struct sk_buff *skb, const struct packet *packet)
{
	struct sock *sk = READ(skb->sk);

	if (READ(skb->skb_iif))
		return true;
	if (sk)
		return net_of(sk) != net_of_packet(skb);
	return packet->tunnelled || segment_of(packet) != SEGMENT_SYN_ACK;
}

/* Starts the record of the scratch's packet. Gives false if its drop turns out to be no loss. */
INLINE bool describe_drop(struct record *record, struct sk_buff *skb, u64 code, u32 reason)
{
	struct packet *packet = &scratch_of(record)->packet;
	struct outcome *outcome = &record->id.outcome;
	u32 slot = slot_of(record);

	packet->tuple.netns = netns_of_packet(skb);
	start_packet_record(record, packet, 0);
	outcome->drop_reason = reason;
	if (came_from_elsewhere(skb, packet))
		outcome->evidence |= EVIDENCE(DROP_INBOUND);
	if (outcome->segment == SEGMENT_SYN && is_refusal_by_old_socket(reason)) {
		if (has_opened(record->flow))
			return false; /* a late copy of the socket's own SYN */
		add_old_socket(record);
	}
	if (reason == DROP_REASON(tcp_listen_overflow))
		outcome->evidence |= EVIDENCE(ACCEPT_QUEUE_FULL);
	add_drop_site(slot, (u64)skb, code,
		      reason == DROP_REASON(tc_ingress) || reason == DROP_REASON(xdp));
	note_if_arrived(slot, (u64)skb);
	if (reason == DROP_REASON(netfilter_drop))
		add_filtered_packet(slot, (u64)skb);
	/* TCP frees a duplicate SYN without a reason. */
	return reason != DROP_REASON(not_specified) || outcome->hook != HOOK_INPUT || packet->tunnelled;
}

/* Without a reason, only a drop on the way through is sure to be of the packet's one copy. Any other
 * is kept as evidence, which shows only if its sender gets no answer. */
INLINE bool is_sure_loss(const struct outcome *outcome)
{
	if (outcome->drop_reason != DROP_REASON(not_specified) ||
	    !(outcome->evidence & EVIDENCE(DROP_INBOUND)))
		return true;
	return outcome->hook == HOOK_FORWARD || outcome->hook == HOOK_POSTROUTING ||
	       outcome->evidence & (EVIDENCE(HAIRPIN) | EVIDENCE(TUNNELLED) | EVIDENCE(BY_XDP));
}

INLINE void on_drop(struct record *record, struct sk_buff *skb, u64 code, u32 reason)
{
	struct packet *packet = &scratch_of(record)->packet;
	struct identity *id = &record->id;
	bool inferred = SETTINGS.tcp.infers_reasons && reason == SETTINGS.tcp.unnamed;
	u64 evidence = inferred ? EVIDENCE(REASON_INFERRED) : 0;

	if (inferred) {
		infer_reason(slot_of(record), (u64)skb, code);
		reason = scratch_of(record)->inferred_reason;
	}
	if (reason == DROP_REASON(netfilter_drop))
		evidence |= take_conntrack_evidence() | take_answer_evidence(skb);
	if (is_no_loss(reason) || !read_carried_packet(packet, skb))
		return;

	enum segment segment = segment_of(packet);
	bool handshake = segment == SEGMENT_SYN || segment == SEGMENT_SYN_ACK;
	/* The other drops are worth their cost only while a stall may need them. */
	bool everyday = !handshake && !explains_timeout(reason);

	if (segment == SEGMENT_RST || (everyday && !any_resends_in_vain()))
		return;

	struct sock *sk = READ(skb->sk);

	if (is_not_tcps(sk, packet) || !describe_drop(record, skb, code, reason))
		return;
	if (everyday && id->outcome.hook == HOOK_INPUT) /* it is TCP's own */
		return;
	id->outcome.evidence |= evidence;

	bool inbound = id->outcome.evidence & EVIDENCE(DROP_INBOUND);
	bool request = segment == SEGMENT_SYN || reason == DROP_REASON(tcp_listen_overflow);

	if (!inbound)
		swap_ends(&id->tuple);
	/* A packet that is only passing through is nobody's, whoever listens on its port. */
	if (inbound ? request && id->outcome.evidence & EVIDENCE(ARRIVED) : segment == SEGMENT_SYN_ACK) {
		listener_owner(&id->owner, &id->tuple);
		set_peer(&record->peer, &id->owner, id->tuple.netns);
	}
	leave_evidence(record, packet);
	if (!handshake || !is_sure_loss(&id->outcome))
		return;

	struct conn *conn = inbound ? NULL : find_conn(sk);

	if (conn) {
		record->conn = conn->number;
		id->owner = conn->owner;
	}
	if (segment == SEGMENT_SYN && inbound)
		note_conntrack_origin(slot_of(record), (u64)skb);
	report_drop(record, packet);
}

/* A program that could read an argument which its tracepoint lacks is not attached. */
#define GIVEN_REASON (SETTINGS.tcp.gives_reasons ? ARG(2) : SETTINGS.tcp.unnamed)

ON_TRACEPOINT(kfree_skb, WITH_RECORD(on_drop(record, PTR(0), ARG(1), GIVEN_REASON)))
