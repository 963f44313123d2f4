/* Reading a packet's IP and TCP headers. */
#pragma once
#include "network.h"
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
	bool tunnelled;
};

/* What the two versions' headers both have. */
struct ip_summary {
	u32 length; /* with the header */
	u8 header_bytes, protocol, ttl, tos;
};

/* Gives false for what is not IP, and for a fragment other than the first. */
INLINE bool summarize_ip_header(struct ip_summary *ip, const u8 *start)
{
	union {
		struct ipv4_header v4;
		struct { u8 first, second; u16 label, length; u8 protocol, hop_limit; } v6;
	} header;

	READ_INTO(header, *start);
	if (header.v6.first >> 4 == 6) {
		*ip = (struct ip_summary){ 40 + __builtin_bswap16(header.v6.length), 40,
					   header.v6.protocol, header.v6.hop_limit,
					   header.v6.first << 4 | header.v6.second >> 4 };
		return true;
	}
	*ip = (struct ip_summary){ __builtin_bswap16(header.v4.length),
				   (header.v4.version_and_words & 15) * 4, header.v4.protocol,
				   header.v4.ttl, header.v4.service };
	return header.v4.version_and_words >> 4 == 4 &&
	       !(header.v4.fragment & __builtin_bswap16(0x1fff));
}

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

/* A packet that leaves has a route before it has a device, and a tunnel's device may be in another
 * namespace than its route. One that has reached TCP has lost its device. */
INLINE struct net *net_of_packet(struct sk_buff *skb)
{
	struct net_device *device = READ(skb->dev), *routed = READ(route_of(skb)->dev);

	if (routed && !(device && READ(skb->skb_iif)))
		device = routed;
	return READ(device->nd_net.net) ?: net_of(READ(skb->sk));
}

INLINE u32 netns_of_packet(struct sk_buff *skb)
{
	return netns_number(net_of_packet(skb));
}

INLINE bool is_ip(struct sk_buff *skb)
{
	u16 protocol = __builtin_bswap16(READ(skb->protocol));

	return protocol == ETH_P_IP || protocol == ETH_P_IPV6;
}

/* Gives false unless it is TCP. Leaves the namespace to the caller, who may not need it. */
INLINE bool read_packet(struct packet *packet, struct sk_buff *skb)
{
	return is_ip(skb) && read_headers(packet, skb, network_header(skb), 14);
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

INLINE bool same_ends(const struct tuple *a, const struct tuple *b)
{
	return a->lport == b->lport && a->rport == b->rport && same_address(&a->laddr, &b->laddr) &&
	       same_address(&a->raddr, &b->raddr);
}

/* Whether they are the two ends of a connection that has no NAT. */
INLINE bool mirrored(const struct tuple *a, const struct tuple *b)
{
	return a->lport == b->rport && a->rport == b->lport && same_address(&a->laddr, &b->raddr) &&
	       same_address(&a->raddr, &b->laddr);
}
