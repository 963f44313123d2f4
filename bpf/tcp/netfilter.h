/* What is known of a packet that netfilter drops: what a rule may have tested, whether conntrack was
 * full, and whether it was answered. */
#pragma once
#include "places.h"

#define CONNTRACK_DROP_DELAY_NS 50000000

DEFINE_EVIDENCE(CONNTRACK_FULL, 13);
DEFINE_EVIDENCE(ANSWERED, 30); /* netfilter sent a reset or an ICMP error for it */

/* What a firewall's rules may have tested. For a tunnel, it is the outer packet's. */
struct filtered_packet {
	struct address saddr, daddr;
	u32 arrived_by, device_index, route_index;
	u32 mark;
	s32 socket_uid;
	u16 sport, dport;
	u16 length;
	u8 protocol, tcp_flags, ttl, tos;
	u8 conntrack_info; /* the kernel's enum ip_conntrack_info */
};
DEFINE_SECTION(filtered_packet, 13);

/* The packet's conntrack entry, with the addresses of its connection's first packet. */
struct tracking {
	struct address saddr, daddr;
	u32 status_bits, mark;
	u16 sport, dport;
};
DEFINE_SECTION(tracking, 14);

/* When conntrack last found its table full on this CPU. The packet's drop follows at once. */
DEFINE_MAP(conntrack_full_ns, PERCPU_ARRAY, 1, u32, u64);

/* The packet that netfilter last answered on this CPU. Kernels differ on which argument it is. */
struct answered {
	u64 arguments[2];
};
DEFINE_MAP(last_answered, PERCPU_ARRAY, 1, u32, struct answered);

/* A SYN's conntrack entry has what its client asked this namespace for. */
SUBPROGRAM int note_conntrack_origin(u32 slot, u64 skb_address)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct nf_conn *entry = conntrack_of((void *)skb_address);

	if (!scratch || !entry || scratch->packet.tunnelled)
		return 0;
	read_conntrack_tuple(&scratch->tuple, entry, false);
	swap_ends(&scratch->tuple);
	if (!same_ends(&scratch->tuple, &scratch->packet.tuple))
		scratch->record.translated = scratch->tuple;
	return 0;
}

OUT_OF_LINE void add_tracking(struct record *record, struct nf_conn *entry, struct tuple *original)
{
	struct tracking *tracking = ADD_SECTION(record, tracking);
	u8 hook = record->id.outcome.hook;

	read_conntrack_tuple(original, entry, false);
	tracking->saddr = original->laddr;
	tracking->daddr = original->raddr;
	tracking->sport = original->lport;
	tracking->dport = original->rport;
	tracking->status_bits = conntrack_status(entry);
	tracking->mark = conntrack_mark(entry);
	/* An entry that only its packet holds is not in the table yet. */
	if (tracking->status_bits & SOURCE_NAT_DONE && conntrack_holders(entry) == 1 &&
	    hook != HOOK_PREROUTING && hook != HOOK_NONE)
		record->id.outcome.evidence |= EVIDENCE(BY_CONNTRACK);
}

OUT_OF_LINE void read_outer_headers(struct filtered_packet *facts, const u8 *header, struct tuple *ends)
{
	struct ip_summary ip;

	summarize_ip_header(&ip, header);
	read_ip_header(ends, header);
	facts->saddr = ends->raddr;
	facts->daddr = ends->laddr;
	facts->sport = __builtin_bswap16(READ(((u16 *)(header + ip.header_bytes))[0]));
	facts->dport = __builtin_bswap16(READ(((u16 *)(header + ip.header_bytes))[1]));
	facts->length = ip.length;
	facts->protocol = ip.protocol;
	facts->ttl = ip.ttl;
	facts->tos = ip.tos;
}

/* Adds what Python needs to find the rule that dropped the scratch's packet. */
SUBPROGRAM int add_filtered_packet(u32 slot, u64 skb_address)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sk_buff *skb = (void *)skb_address;

	if (!scratch)
		return 0;

	struct filtered_packet *facts = ADD_SECTION(&scratch->record, filtered_packet);
	struct net_device *device = READ(skb->dev), *route_device = READ(route_of(skb)->dev);
	struct sock *sk = READ(skb->sk);
	struct nf_conn *entry = conntrack_of(skb);
	u8 state = state_of(sk);

	read_outer_headers(facts, network_header(skb), &scratch->tuple);
	facts->arrived_by = READ(skb->skb_iif);
	facts->device_index = READ(device->ifindex);
	facts->route_index = READ(route_device->ifindex);
	facts->mark = READ(skb->mark);
	facts->socket_uid =
		state == TCP_SYN_SENT || state == TCP_ESTABLISHED ? READ(sk->sk_uid.val) : -1;
	facts->tcp_flags = scratch->packet.flags;
	facts->conntrack_info = conntrack_word(skb) & CONNTRACK_INFO_MASK;
	if (entry)
		add_tracking(&scratch->record, entry, &scratch->tuple);
	return 0;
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

INLINE u64 take_answer_evidence(struct sk_buff *skb)
{
	struct answered *last = SETTINGS.tcp.function_hooks ? map_single(last_answered) : NULL;

	if (!last || (last->arguments[0] != (u64)skb && last->arguments[1] != (u64)skb))
		return 0;
	ZERO(*last);
	return EVIDENCE(ANSWERED);
}

INLINE void on_answer(u64 second_argument, u64 third_argument)
{
	struct answered *last = map_single(last_answered);

	if (last)
		*last = (struct answered){ { second_argument, third_argument } };
}

/* Conntrack tries to evict only when its table is full, and drops the packet if it cannot. */
INLINE void on_conntrack_eviction(u8 made_room)
{
	u64 *full_ns = map_single(conntrack_full_ns);

	if (full_ns && !made_room)
		*full_ns = bpf_ktime_get_ns();
}

ON_ENTRY(nf_send_reset, on_answer(ARG(1), ARG(2)))
ON_ENTRY(nf_send_reset6, on_answer(ARG(1), ARG(2)))
ON_ENTRY(nf_send_unreach6, on_answer(ARG(1), 0))
ON_RETURN(early_drop, 2, on_conntrack_eviction(RESULT))
