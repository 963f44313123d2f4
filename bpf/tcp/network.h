/* The kernel's device, route and conntrack fields that the TCP programs read. */
#pragma once
#include "../filters.h"
#include "kernel.h"

#ifdef ENGINE_BCC

#include <linux/inetdevice.h>
#include <net/if_inet6.h>
#include <net/ip6_fib.h>
#include <net/route.h>
#include <net/rtnetlink.h>
#include <net/sch_generic.h>
#if IS_ENABLED(CONFIG_NF_CONNTRACK)
#include <net/netfilter/nf_conntrack.h>
#endif

#else

enum { DST_FAKE_RTABLE = 0x10, DST_METADATA = 0x80 };

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct rtnl_link_ops { const char *kind; };
struct in_ifaddr { struct in_ifaddr *ifa_next; u32 ifa_local; };
struct ipv4_devconf { int data[8]; };
struct in_device { struct in_ifaddr *ifa_list; struct ipv4_devconf cnf; };
struct inet6_ifaddr { struct in6_addr addr; struct list_head if_list; };
struct ipv6_devconf { int forwarding; };
struct inet6_dev { struct list_head addr_list; struct ipv6_devconf cnf; };

struct Qdisc { void *enqueue; };
struct netdev_queue { struct Qdisc *qdisc; };

struct rtable { u32 rt_flags; u8 rt_is_input; u8 rt_gw_family; u32 rt_gw4; struct in6_addr rt_gw6; };
struct rt6_info { struct in6_addr rt6i_gateway; u32 rt6i_flags; };

struct nf_conntrack_tuple { int unread; };
struct nf_conntrack_tuple_hash { struct nf_conntrack_tuple tuple; };
struct nf_conntrack { int unread; };
struct nf_conn {
	struct nf_conntrack ct_general;
	struct nf_conntrack_tuple_hash tuplehash[2];
	unsigned long status;
	u32 mark;
};

#pragma clang attribute pop

#endif

#define LOCAL_ROUTE 0x80000000 /* RTCF_LOCAL, and IPv6's RTF_LOCAL */
#define IS_BRIDGE_PORT 0x200   /* IFF_BRIDGE_PORT */
#define SOURCE_NAT_DONE 0x80   /* IPS_SRC_NAT_DONE */
#define CONNTRACK_INFO_MASK 7ul

enum { FORWARDING, RP_FILTER = 7 }; /* in struct ipv4_devconf */

/* The layout of struct nf_conntrack_tuple, which is the same in every kernel. */
struct conntrack_tuple {
	struct address source;
	u16 source_port, family;
	struct address destination;
	u16 destination_port;
};

INLINE struct dst_entry *route_of(struct sk_buff *skb)
{
	return (struct dst_entry *)(READ(skb->_skb_refdst) & ~1ul);
}

/* In Linux 6.12 the flags became a bit-field, which has no address, at the start of the struct. The
 * same change removed NETIF_F_LLTX. */
INLINE bool is_bridge_port(struct net_device *device)
{
#ifndef ENGINE_BCC
	const void *flags = (void *)device + __builtin_preserve_field_info(device->priv_flags, 0);
#elif defined(NETIF_F_LLTX)
	const void *flags = &device->priv_flags;
#else
	const void *flags = device;
#endif
	return READ(*(u32 *)flags) & IS_BRIDGE_PORT;
}

/* Whether a device has tc filters, for "ingress" or "egress". Only kernels that do not name their
 * drops are asked, and all those have these members. */
#ifndef ENGINE_BCC
#define TC_FILTERS(device, way) (FIELD_EXISTS((device)->miniq_##way) && READ((device)->miniq_##way))
#elif defined(CONFIG_NET_CLS_ACT) && !__has_include(<net/dropreason.h>)
#define TC_FILTERS(device, way) READ((device)->miniq_##way)
#else
#define TC_FILTERS(device, way) false
#endif

INLINE bool forwards_ipv6(struct net *net)
{
#if !defined(ENGINE_BCC) || defined(CONFIG_IPV6) || defined(CONFIG_IPV6_MODULE)
	if (FIELD_EXISTS(net->ipv6.devconf_all))
		return READ(READ(net->ipv6.devconf_all)->forwarding);
#endif
	return false;
}

INLINE bool is_local_route(struct dst_entry *route, bool ipv6)
{
	if (ipv6 && FIELD_EXISTS(((struct rt6_info *)route)->rt6i_flags))
		return READ(((struct rt6_info *)route)->rt6i_flags) & LOCAL_ROUTE;
	return READ(((struct rtable *)route)->rt_flags) & LOCAL_ROUTE;
}

INLINE void read_gateway(struct address *gateway, struct dst_entry *route, bool ipv6)
{
	struct rtable *ipv4 = (void *)route;

	if (ipv6 && FIELD_EXISTS(((struct rt6_info *)route)->rt6i_gateway))
		READ_INTO(*gateway, ((struct rt6_info *)route)->rt6i_gateway);
	else if (READ(ipv4->rt_gw_family) == AF_INET6)
		READ_INTO(*gateway, ipv4->rt_gw6);
	else if (READ(ipv4->rt_gw_family) == AF_INET)
		*gateway = ipv4_address(READ(ipv4->rt_gw4));
}

/* A kernel may be built without conntrack, or without its marks. */
#ifndef ENGINE_BCC
#define CONNTRACK_FIELD(field, value) (FIELD_EXISTS(field) ? (value) : 0)
#define CONNTRACK_MARK_FIELD CONNTRACK_FIELD
#else
#if IS_ENABLED(CONFIG_NF_CONNTRACK)
#define CONNTRACK_FIELD(field, value) (value)
#else
#define CONNTRACK_FIELD(field, value) 0
#endif
#ifdef CONFIG_NF_CONNTRACK_MARK
#define CONNTRACK_MARK_FIELD CONNTRACK_FIELD
#else
#define CONNTRACK_MARK_FIELD(field, value) 0
#endif
#endif

struct nf_conn;

/* The entry's address, with the packet's enum ip_conntrack_info in the lowest bits. */
INLINE unsigned long conntrack_word(struct sk_buff *skb)
{
	return CONNTRACK_FIELD(skb->_nfct, READ(skb->_nfct));
}

INLINE const void *conntrack_tuple_at(struct nf_conn *entry, bool reply)
{
	return CONNTRACK_FIELD(entry->status,
			       reply ? &entry->tuplehash[1].tuple : &entry->tuplehash[0].tuple);
}

INLINE u32 conntrack_status(struct nf_conn *entry)
{
	return CONNTRACK_FIELD(entry->status, READ(entry->status));
}

INLINE u32 conntrack_mark(struct nf_conn *entry)
{
	return CONNTRACK_MARK_FIELD(entry->mark, READ(entry->mark));
}

INLINE u32 conntrack_holders(struct nf_conn *entry)
{
	return CONNTRACK_FIELD(entry->status, READ(*(u32 *)&entry->ct_general));
}
