/* Reading a packet's IP and TCP headers. */
#pragma once
#include "sockets.h"

enum { FLAG_SYN = 0x02, FLAG_RST = 0x04, FLAG_ACK = 0x10 };

struct ipv4_header {
	u8 version_and_words, service;
	u16 length, id, fragment;
	u8 ttl, protocol;
	u16 checksum;
	u32 source, destination;
};

struct tcp_header {
	u16 source, destination;
	u32 seq, ack;
	u8 words, flags;
};

/* The tuple is as the packet's receiver sees it. */
struct packet {
	struct tuple tuple;
	const u8 *tcp_header;
	u32 seq;
	u32 ack;
	u8 flags;
};

/* Fills in the addresses. Gives the header's length if TCP follows it, -1 if something else does. */
INLINE int read_ip_header(struct tuple *tuple, const u8 *ip)
{
	struct ipv4_header header;

	READ_INTO(header, *ip);
	if (header.version_and_words >> 4 == 6) {
		READ_INTO(tuple->raddr, ip[8]);
		READ_INTO(tuple->laddr, ip[24]);
		return ((u8 *)&header)[6] == IPPROTO_TCP ? 40 : -1;
	}
	tuple->raddr = ipv4_address(header.source);
	tuple->laddr = ipv4_address(header.destination);
	if (header.version_and_words >> 4 != 4 || header.protocol != IPPROTO_TCP ||
	    header.fragment & __builtin_bswap16(0x1fff))
		return -1;
	return (header.version_and_words & 15) * 4;
}

/* `ip` points into `skb`. An ICMP error may quote only the ports and the sequence number. */
INLINE bool read_headers(struct packet *packet, struct sk_buff *skb, const u8 *ip, int needed)
{
	int ip_length = read_ip_header(&packet->tuple, ip);
	struct tcp_header tcp;

	if (ip_length < 0 || ip + ip_length + needed > READ(skb->head) + READ(skb->tail))
		return false;
	packet->tcp_header = ip + ip_length;
	READ_INTO(tcp, ip[ip_length]);
	packet->tuple.rport = __builtin_bswap16(tcp.source);
	packet->tuple.lport = __builtin_bswap16(tcp.destination);
	packet->seq = __builtin_bswap32(tcp.seq);
	packet->ack = __builtin_bswap32(tcp.ack);
	packet->flags = tcp.flags;
	return true;
}

INLINE const u8 *network_header(struct sk_buff *skb)
{
	return READ(skb->head) + READ(skb->network_header);
}

/* The device is gone from a packet that has reached TCP, and not yet set in one that leaves it. */
INLINE u32 netns_of_packet(struct sk_buff *skb)
{
	struct net_device *device = READ(skb->dev);
	struct net *net = READ(device->nd_net.net);

	if (!net)
		net = net_of(READ(skb->sk));
	if (!net) {
		struct dst_entry *route = (void *)(READ(skb->_skb_refdst) & ~1ul);

		device = READ(route->dev);
		net = READ(device->nd_net.net);
	}
	return netns_number(net);
}

/* Gives false unless it is TCP. Leaves the namespace to the caller, who may not need it. */
INLINE bool read_packet(struct packet *packet, struct sk_buff *skb)
{
	u16 protocol = __builtin_bswap16(READ(skb->protocol));

	return (protocol == ETH_P_IP || protocol == ETH_P_IPV6) &&
	       read_headers(packet, skb, network_header(skb), 14);
}

INLINE enum segment segment_of(const struct packet *packet)
{
	if (packet->flags & FLAG_RST)
		return SEGMENT_RST;
	if (packet->flags & FLAG_SYN)
		return packet->flags & FLAG_ACK ? SEGMENT_SYN_ACK : SEGMENT_SYN;
	return SEGMENT_ACK;
}

INLINE void swap_ends(struct tuple *tuple)
{
	*tuple = (struct tuple){ tuple->raddr, tuple->laddr, tuple->netns, tuple->rport, tuple->lport };
}
