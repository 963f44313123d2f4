/* Finding the packet that a tunnel's packet carries: IP in IP, GRE, VXLAN and Geneve. */
#pragma once
#include "packets.h"

#define UDP_HEADER_BYTES 8
#define ETHERNET_HEADER_BYTES 14
#define CARRIES_ETHERNET 0x6558

enum { HAS_SEQUENCE = 0x10, HAS_KEY = 0x20, HAS_CHECKSUM = 0x80 }; /* GRE: each adds a word */
enum { VXLAN_HAS_ID = 0x08, GENEVE_OPTION_WORDS = 0x3f };

/* GRE's and Geneve's headers start so. In VXLAN's, only the flags are there. */
struct tunnel_header {
	u8 flags, more_flags;
	u16 carries;
};

/* Gives the address of the inner IP header, or 0. A UDP tunnel may use any port, so it is known by
 * its shape: the inner packet ends just where the outer one does. */
SUBPROGRAM u64 tunnelled_header(u64 outer_address)
{
	const u8 *outer = (const u8 *)outer_address;
	struct tunnel_header tunnel;
	struct ip_summary ip;

	if (!summarize_ip_header(&ip, outer))
		return 0;

	const u8 *inner = outer + ip.header_bytes, *end = outer + ip.length;

	if (ip.protocol == IPPROTO_GRE) {
		READ_INTO(tunnel, *inner);
		inner += 4 + (tunnel.flags & HAS_SEQUENCE) / 4 + (tunnel.flags & HAS_KEY) / 8 +
			 (tunnel.flags & HAS_CHECKSUM) / 32;
		if (tunnel.carries == __builtin_bswap16(CARRIES_ETHERNET))
			inner += ETHERNET_HEADER_BYTES;
	} else if (ip.protocol == IPPROTO_UDP) {
		READ_INTO(tunnel, inner[UDP_HEADER_BYTES]);
		if (tunnel.carries == __builtin_bswap16(CARRIES_ETHERNET))
			inner += (tunnel.flags & GENEVE_OPTION_WORDS) * 4;
		else if (!(tunnel.flags & VXLAN_HAS_ID))
			return 0;
		inner += UDP_HEADER_BYTES + 8 + ETHERNET_HEADER_BYTES;
	} else if (ip.protocol != IPPROTO_IPIP && ip.protocol != IPPROTO_IPV6) {
		return 0;
	}
	return summarize_ip_header(&ip, inner) && inner + ip.length == end ? (u64)inner : 0;
}

/* As read_packet(), but it also looks inside a tunnel's packet. */
INLINE bool read_carried_packet(struct packet *packet, struct sk_buff *skb)
{
	if (!is_ip(skb))
		return false;

	const u8 *ip = network_header(skb);
	const u8 *inner = (const u8 *)tunnelled_header((u64)ip);

	packet->tunnelled = inner;
	return read_headers(packet, skb, inner ?: ip, 14);
}
