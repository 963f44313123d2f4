/* Why a packet was dropped, on a kernel that names few drops or none. The tracepoint's location is in
 * the function that freed the packet. Most of those have several reasons to, so a reason is given
 * only if the packet and its device bear it out. */
#pragma once
#include "listeners.h"
#include "places.h"

#define STRICT_RP_FILTER 1
#define DONT_FRAGMENT 0x4000

DEFINE_EVIDENCE(REASON_INFERRED, 51); /* the drop reason is ours, and not the kernel's */

/* cmtrace/tcp/drop_reasons.py has the functions of each. */
enum dropper {
	DROPPER_NETFILTER,
	DROPPER_TCP_INPUT,
	DROPPER_IP_INPUT,
	DROPPER_ROUTING,
	DROPPER_ERROR_ROUTE,
	DROPPER_FORWARDING,
	DROPPER_FRAGMENTING,
	DROPPER_IP_OUTPUT,
	DROPPER_NEIGHBOR,
	DROPPER_NEIGHBOR_QUEUE,
	DROPPER_DEVICE_INPUT,
	DROPPER_DEVICE_OUTPUT,
	DROPPER_LIST,
	DROPPER_XDP,
	DROPPER_BACKLOG,
};
EXPORT(enum, dropper);

struct code_prefix {
	u32 bits;
	u8 address[8]; /* the highest byte first */
};
DEFINE_MAP(droppers, LPM_TRIE, 1 << 10, struct code_prefix, u32);

/* Python knows the listeners that are older than the tracer only where it may look. */
INLINE bool knows_all_listeners(u32 netns)
{
	struct session *state = map_single(session);

	if (SETTINGS.tcp.only_known_netns && netns != SETTINGS.tcp.only_known_netns)
		return false;
	return state && !state->refusals[SHORTAGE_LISTENERS];
}

/* TCP notes the sequence number in the packet once a socket's checks have passed it, or there is no
 * socket. After that it also frees each duplicate SYN of a listener's. */
INLINE u32 reason_in_tcp(struct sk_buff *skb, struct packet *packet)
{
	if (!read_packet(packet, skb))
		return DROP_REASON(not_specified);
	if (READ(*(u32 *)&skb->cb) != packet->seq)
		return DROP_REASON(socket_check);
	if (segment_of(packet) != SEGMENT_SYN || !READ(skb->dev))
		return DROP_REASON(not_specified);
	packet->tuple.netns = netns_of_packet(skb);
	if (listener_for(&packet->tuple) || !knows_all_listeners(packet->tuple.netns))
		return DROP_REASON(not_specified);
	return DROP_REASON(no_socket);
}

INLINE bool is_ordinary_ipv4(u32 address)
{
	u8 first = __builtin_bswap32(address) >> 24;

	return first && first != 127 && first < 224;
}

/* Routing also refuses an address that cannot have come from outside, and bad options. */
INLINE u32 reason_in_routing(struct sk_buff *skb)
{
	struct net_device *device = READ(skb->dev);
	struct in_device *own = READ(device->ip_ptr);
	struct ipv4_devconf *all = READ(READ(device->nd_net.net)->ipv4.devconf_all);
	int of_device = READ(own->cnf.data[RP_FILTER]), of_all = READ(all->data[RP_FILTER]);
	struct ipv4_header header;

	READ_INTO(header, *network_header(skb));
	if ((of_device > of_all ? of_device : of_all) == STRICT_RP_FILTER && !real_route(skb) &&
	    is_ordinary_ipv4(header.source) && is_ordinary_ipv4(header.destination) &&
	    !has_ipv4_address(own, header.source))
		return DROP_REASON(ip_rpfilter);
	return DROP_REASON(address_check);
}

INLINE u32 reason_of_error_route(struct sk_buff *skb)
{
	struct in_device *settings = READ(READ(skb->dev)->ip_ptr);

	if (!READ(skb->skb_iif))
		return DROP_REASON(ip_outnoroutes);
	if (is_ipv6(skb) || READ(settings->cnf.data[FORWARDING]))
		return DROP_REASON(ip_innoroutes);
	return DROP_REASON(ip_inaddrerrors);
}

/* 0 unless the packet is to be cut into several. */
INLINE u32 segment_bytes(struct sk_buff *skb)
{
	return READ(((struct skb_shared_info *)(READ(skb->head) + READ(skb->end)))->gso_size);
}

/* Anything else here is IPsec's policy, or an address that must stay on its link. */
INLINE u32 reason_in_forwarding(struct sk_buff *skb)
{
	const u8 *header = network_header(skb);
	struct net_device *out = READ(route_of(skb)->dev);
	u32 payload = segment_bytes(skb);
	bool ipv6 = is_ipv6(skb);
	struct ip_summary ip = {};

	if (ipv6 && !forwards_ipv6(READ(out->nd_net.net)))
		return DROP_REASON(ip_inaddrerrors);
	summarize_ip_header(&ip, header);
	if (ip.ttl <= 1)
		return DROP_REASON(ip_inhdr);
	if (payload) {
		const struct tcp_header *tcp = (const void *)(header + ip.header_bytes);

		ip.length = ip.header_bytes + payload;
		ip.length += ip.protocol == IPPROTO_TCP ? (READ(tcp->words) >> 4) * 4 : 0;
	}
	if (ip.length > READ(out->mtu) &&
	    (ipv6 || READ(((struct ipv4_header *)header)->fragment) & __builtin_bswap16(DONT_FRAGMENT)))
		return DROP_REASON(pkt_too_big);
	return DROP_REASON(not_specified);
}

/* The stack also frees the copies that come to a bond's or team's spare ports. */
INLINE u32 reason_in_device_input(struct net_device *device)
{
	bool may_be_spare = READ(device->rx_handler) && !is_bridge_port(device);

	return TC_FILTERS(device, ingress) && !may_be_spare ? DROP_REASON(tc_ingress) :
							       DROP_REASON(otherhost);
}

/* A qdisc hands back what it drops as a list. So does much else, but not of packets about to leave. */
INLINE u32 reason_of_list(struct sk_buff *skb)
{
	struct netdev_queue *queue = READ(READ(skb->dev)->_tx);
	struct Qdisc *qdisc = READ(queue->qdisc);

	if (READ(skb->data) == READ(skb->head) + READ(skb->mac_header) && READ(qdisc->enqueue))
		return DROP_REASON(qdisc_drop);
	return DROP_REASON(not_specified);
}

INLINE u32 reason_of(enum dropper dropper, struct sk_buff *skb, struct packet *packet)
{
	struct net_device *device = READ(skb->dev);

	switch (dropper) {
	case DROPPER_NETFILTER:
		return DROP_REASON(netfilter_drop);
	case DROPPER_TCP_INPUT:
		return reason_in_tcp(skb, packet);
	case DROPPER_IP_INPUT: /* a bad header cannot be told from a copy that a bridge has flooded */
		return DROP_REASON(otherhost);
	case DROPPER_ROUTING:
		return reason_in_routing(skb);
	case DROPPER_ERROR_ROUTE:
		return reason_of_error_route(skb);
	case DROPPER_FORWARDING:
		return reason_in_forwarding(skb);
	case DROPPER_FRAGMENTING:
		return DROP_REASON(pkt_too_big);
	case DROPPER_IP_OUTPUT: /* segmenting may have been inlined there */
		return segment_bytes(skb) ? DROP_REASON(not_specified) : DROP_REASON(bpf_cgroup_egress);
	case DROPPER_NEIGHBOR:
		return DROP_REASON(neigh_failed);
	case DROPPER_NEIGHBOR_QUEUE:
		return DROP_REASON(neigh_queuefull);
	case DROPPER_DEVICE_INPUT:
		return reason_in_device_input(device);
	case DROPPER_DEVICE_OUTPUT:
		return TC_FILTERS(device, egress) ? DROP_REASON(tc_egress) : reason_of_list(skb);
	case DROPPER_LIST:
		return reason_of_list(skb);
	case DROPPER_XDP:
		return DROP_REASON(xdp);
	case DROPPER_BACKLOG:
		return DROP_REASON(cpu_backlog);
	}
	return DROP_REASON(not_specified);
}

/* Leaves it in the scratch. */
SUBPROGRAM int infer_reason(u32 slot, u64 skb_address, u64 code)
{
	struct scratch *scratch = SETTINGS.tcp.infers_reasons ? map_find(scratches, &slot) : NULL;
	struct code_prefix key = { .bits = 64 };
	u64 highest_first = __builtin_bswap64(code - 1); /* the call may end its function */

	if (!scratch)
		return 0;
	__builtin_memcpy(key.address, &highest_first, sizeof(key.address));

	u32 *dropper = map_find(droppers, &key);

	scratch->inferred_reason = dropper ? reason_of(*dropper, (void *)skb_address, &scratch->packet) :
					     DROP_REASON(not_specified);
	return 0;
}
