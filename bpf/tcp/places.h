/* Where on this host a packet was when it was dropped. The kernel does not say, so it is worked out
 * from what the packet has been given so far: a device, and then a route. */
#pragma once
#include "nat.h"
#include "scratch.h"

#define DEVICE_BUCKETS 256
#define LIST_STEPS 8 /* how far along one of the kernel's lists a program looks */

DEFINE_EVIDENCE(ARRIVED, 25);   /* it had reached the namespace that has its destination address */
DEFINE_EVIDENCE(BRIDGED, 26);   /* a bridge was passing it on */
DEFINE_EVIDENCE(HAIRPIN, 27);   /* NAT had sent it back to the bridge's port that it came by */
DEFINE_EVIDENCE(TUNNELLED, 28); /* it was inside a tunnel's packet */
DEFINE_EVIDENCE(BY_XDP, 32);    /* its device has a generic XDP program, which gives no reason */

struct drop_site {
	u64 dropped_ns;
	u64 code;                /* the address from which the kernel dropped it */
	struct address gateway;  /* all zeroes if the destination is on the link */
	char in_device[16];
	char out_device[16];
	char out_kind[12];       /* such as bridge or vxlan */
	u32 drop_netns;
};
DEFINE_SECTION(drop_site, 12);

/* A tunnel's metadata, and the stand-in that a bridge gives to netfilter, lead nowhere. */
INLINE struct dst_entry *real_route(struct sk_buff *skb)
{
	struct dst_entry *route = route_of(skb);

	return READ(route->flags) & (DST_METADATA | DST_FAKE_RTABLE) ? NULL : route;
}

INLINE bool is_ipv6(struct sk_buff *skb)
{
	return READ(*network_header(skb)) >> 4 == 6;
}

SUBPROGRAM u64 device_by_index(u64 net_address, u32 index)
{
	struct hlist_head *buckets = READ(((struct net *)net_address)->dev_index_head);
	void *node = READ(((void **)buckets)[index % DEVICE_BUCKETS]);

#pragma nounroll
	for (int step = 0; step < LIST_STEPS && node; step++) {
		struct net_device *device = CONTAINER(node, struct net_device, index_hlist);

		if ((u32)READ(device->ifindex) == index)
			return (u64)device;
		node = READ(*(void **)node);
	}
	return 0;
}

INLINE bool has_ipv4_address(struct in_device *settings, u32 address)
{
	struct in_ifaddr *each = READ(settings->ifa_list);

#pragma nounroll
	for (int step = 0; step < LIST_STEPS && each; step++, each = READ(each->ifa_next))
		if (READ(each->ifa_local) == address)
			return true;
	return false;
}

/* For a packet that has no route yet. It is for this namespace if its device forwards nothing, or
 * has the address. */
INLINE bool stays_here(struct net_device *device, const struct address *address)
{
	if (ip_version(address) == 4) {
		struct in_device *settings = READ(device->ip_ptr);

		return has_ipv4_address(settings, address->words[3]) ||
		       (settings && !READ(settings->cnf.data[FORWARDING]));
	}
	if (!FIELD_EXISTS(((struct inet6_ifaddr *)device)->if_list))
		return false;

	struct inet6_dev *settings = READ(device->ip6_ptr);
	struct list_head *head = &settings->addr_list, *node = READ(head->next);

#pragma nounroll
	for (int step = 0; step < LIST_STEPS && node && node != head; step++, node = READ(node->next)) {
		struct address each;

		READ_INTO(each, CONTAINER(node, struct inet6_ifaddr, if_list)->addr);
		if (same_address(&each, address))
			return true;
	}
	return settings && !READ(settings->cnf.forwarding);
}

/* Some hooks look alike from here, as prerouting and input do on loopback. cmtrace/tcp/firewall.py
 * knows which, and the ruleset then tells them apart. */
INLINE enum hook find_hook(struct sk_buff *skb, struct net_device *in)
{
	struct net_device *device = READ(skb->dev);
	struct dst_entry *route = real_route(skb);
	bool ipv6 = is_ipv6(skb);

	if (READ(skb->data) < network_header(skb))
		return HOOK_NONE; /* it has its link's header, so IP has finished with it */
	/* br_netfilter gives a route to what it shows to IP's hooks. */
	if (is_bridge_port(device))
		return route_of(skb) && is_bridge_port(in) ? HOOK_FORWARD : HOOK_BRIDGE;
	if (!READ(skb->skb_iif))
		return !route ? HOOK_NONE : device == READ(route->dev) ? HOOK_POSTROUTING : HOOK_OUTPUT;
	if (!route)
		return device ? HOOK_PREROUTING : HOOK_INPUT;
	if (is_local_route(route, ipv6))
		return HOOK_INPUT;
	if (READ(device->ifindex) != READ(skb->skb_iif) && device == READ(route->dev))
		return HOOK_POSTROUTING;
	/* IPVS sends a packet on as if it were this host's own. */
	return ipv6 || READ(((struct rtable *)route)->rt_is_input) ? HOOK_FORWARD : HOOK_OUTPUT;
}

INLINE bool sent_to_itself(struct sk_buff *skb)
{
	struct { u16 destination[3], source[3]; } link;

	bpf_probe_read_kernel(&link, sizeof(link), READ(skb->head) + READ(skb->mac_header));
	return !((link.destination[0] ^ link.source[0]) | (link.destination[1] ^ link.source[1]) |
		 (link.destination[2] ^ link.source[2]));
}

INLINE struct net_device *in_device_of(struct sk_buff *skb)
{
	struct net_device *device = READ(skb->dev);
	int index = READ(skb->skb_iif);

	if (READ(device->ifindex) == index)
		return device;
	return index ? (void *)device_by_index((u64)net_of_packet(skb), index) : NULL;
}

INLINE void name_devices(struct record *record, struct drop_site *site, struct sk_buff *skb,
			 struct net_device *in)
{
	struct net_device *device = READ(skb->dev), *out = device;
	struct dst_entry *route = real_route(skb);
	u8 hook = record->id.outcome.hook;

	if (hook == HOOK_OUTPUT || (hook == HOOK_FORWARD && !is_bridge_port(device)))
		out = READ(route->dev);
	else if (hook == HOOK_PREROUTING || hook == HOOK_INPUT || (in == device && !route))
		out = NULL;

	const struct rtnl_link_ops *operations = READ(out->rtnl_link_ops);

	READ_INTO(site->in_device, in->name);
	READ_INTO(site->out_device, out->name);
	bpf_probe_read_kernel_str(site->out_kind, sizeof(site->out_kind), READ(operations->kind));
	if (out && route)
		read_gateway(&site->gateway, route, is_ipv6(skb));
	record->devices = (u64)READ(skb->skb_iif) << 32 | (u32)READ(out->ifindex);
}

/* Adds the place to the record of the scratch's packet. `ingress` says that it had only just come
 * from its device. */
SUBPROGRAM int add_drop_site(u32 slot, u64 skb_address, u64 code, u32 ingress)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sk_buff *skb = (void *)skb_address;

	if (!scratch)
		return 0;

	struct record *record = &scratch->record;
	struct outcome *outcome = &record->id.outcome;
	struct net_device *in = in_device_of(skb);
	u8 hook = ingress ? HOOK_NONE : find_hook(skb, in);

	if (hook == HOOK_PREROUTING && outcome->drop_reason == DROP_REASON(not_specified)) {
		hook = HOOK_NONE; /* IP gives reasons, so it has not had the packet */
		if (READ(in->xdp_prog))
			outcome->evidence |= EVIDENCE(BY_XDP);
	}

	bool bridged = hook != HOOK_NONE && is_bridge_port(READ(skb->dev));

	outcome->hook = hook;
	if (bridged)
		outcome->evidence |= EVIDENCE(BRIDGED);
	if (bridged && outcome->drop_reason != DROP_REASON(netfilter_drop)) {
		outcome->hook = HOOK_BRIDGE;
		if (conntrack_of(skb) && sent_to_itself(skb))
			outcome->evidence |= EVIDENCE(HAIRPIN);
	}
	if (scratch->packet.tunnelled)
		outcome->evidence |= EVIDENCE(TUNNELLED);
	else if (hook == HOOK_INPUT)
		outcome->evidence |= EVIDENCE(ARRIVED);

	struct drop_site *site = ADD_SECTION(record, drop_site);

	site->dropped_ns = record->time_ns;
	site->code = code;
	site->drop_netns = record->id.tuple.netns;
	name_devices(record, site, skb, in);
	return 0;
}

/* Whether a packet that has arrived, and has no route yet, is for this namespace. A bridge that
 * shows a port's packet to netfilter may yet pass it on. */
SUBPROGRAM int note_if_arrived(u32 slot, u64 skb_address)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sk_buff *skb = (void *)skb_address;
	struct net_device *device = READ(skb->dev);
	int index = READ(device->ifindex);

	if (scratch && !scratch->packet.tunnelled && !real_route(skb) && !is_bridge_port(device) &&
	    index == READ(skb->skb_iif) && stays_here(device, &scratch->packet.tuple.laddr))
		scratch->record.id.outcome.evidence |= EVIDENCE(ARRIVED);
	return 0;
}
