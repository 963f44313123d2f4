/* Whether a packet that has a socket's sequence number is really that socket's.
 *
 * In a flood, some stranger has the same number. So the port must agree too or, where NAT has
 * changed the port, the TCP timestamp, which has a random offset that NAT leaves alone. */
#pragma once
#include "packets.h"

#define TCP_HEADER_BYTES 20
#define OPTIONS_SEARCHED 8
/* How long a packet that has left its socket may wait for ARP or neighbour discovery. */
#define NEIGHBOR_WAIT_NS 4000000000

enum { OPTION_NOP = 1, OPTION_TIMESTAMPS = 8 };

/* What a packet shows of the socket that sent it, or that it answers. */
struct sender {
	u32 timestamp; /* 0 if it has none */
	u16 port;
};

/* The packet's own timestamp, or the one that it echoes. */
SUBPROGRAM u32 read_timestamp(u64 header_address, u32 echoed)
{
	const u8 *header = (const u8 *)header_address;
	const u8 *option = header + TCP_HEADER_BYTES;
	const u8 *end = header + (READ(((struct tcp_header *)header)->words) >> 4) * 4;

	for (int n = 0; n < OPTIONS_SEARCHED && option < end; n++) {
		u8 kind = READ(option[0]);

		if (kind == OPTION_TIMESTAMPS)
			return __builtin_bswap32(READ(((u32 *)(option + 2))[echoed]));
		option += kind <= OPTION_NOP ? 1 : READ(option[1]);
	}
	return 0;
}

INLINE struct sender sender_of(const struct packet *packet, bool reply)
{
	return (struct sender){ read_timestamp((u64)packet->tcp_header, reply),
				reply ? packet->tuple.lport : packet->tuple.rport };
}

INLINE bool clock_agrees(u32 ticks, u64 time_ns, u32 tick_ns)
{
	u32 slack = NEIGHBOR_WAIT_NS / tick_ns;

	return (u32)(time_ns / tick_ns) - ticks + slack < 2 * slack;
}

/* `time_ns` is when the packet was seen. A socket without timestamps cannot tell, and says yes. */
INLINE bool sent_by(struct sock *sk, const struct sender *sender, u64 time_ns)
{
	if (sender->port == local_port(sk) || READ(TCP_SOCK(sk)->tcp_header_len) <= TCP_HEADER_BYTES)
		return true;

	u32 ticks = sender->timestamp - READ(TCP_SOCK(sk)->tsoffset);

	/* Since Linux 6.7, a route may choose microseconds. */
	return sender->timestamp &&
	       (clock_agrees(ticks, time_ns, 1000000) || clock_agrees(ticks, time_ns, 1000));
}
