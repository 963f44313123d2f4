/* The number that both ends of a connection know it by. NAT changes addresses and ports, but not
 * the initial sequence numbers, so it is made of those. */
#pragma once
#include "sockets.h"

/* Of the two numbers' 64 bits a flow keeps 48, so that it cannot be turned back into them. */
#define HALF_FLOW_BITS 24

INLINE u64 scramble(u64 value)
{
	value = (value ^ value >> 32) * 0x9e3779b97f4a7c15ull;
	value = (value ^ value >> 29) * 0xd1342543de82ef95ull;
	return value ^ value >> 32;
}

/* The first half is the client's alone, so a SYN that got no answer has it too. */
INLINE u64 flow_of(u32 client_isn, u32 server_isn)
{
	u64 first = scramble(client_isn) >> (64 - HALF_FLOW_BITS);
	u64 second = scramble((u64)client_isn << 32 | server_isn) >> (64 - HALF_FLOW_BITS);

	return first << HALF_FLOW_BITS | second;
}

INLINE u64 flow_of_attempt(u32 client_isn)
{
	return flow_of(client_isn, 0);
}

/* A client counts its SYN among the bytes that were acknowledged, and a server does not. */
INLINE u32 own_isn(struct sock *sk, enum role role)
{
	return READ(TCP_SOCK(sk)->snd_una) - READ(TCP_SOCK(sk)->bytes_acked) - (role == ROLE_SERVER);
}

INLINE u32 peer_isn(struct sock *sk)
{
	return READ(TCP_SOCK(sk)->rcv_nxt) - READ(TCP_SOCK(sk)->bytes_received) - 1;
}

/* A client has received no byte yet as it opens, which saves a read. */
INLINE u64 flow_of_opening_client(struct sock *sk)
{
	return flow_of(own_isn(sk, ROLE_CLIENT), READ(TCP_SOCK(sk)->rcv_nxt) - 1);
}

/* For a socket that has heard from its peer. */
OUT_OF_LINE u64 flow_of_socket(struct sock *sk, enum role role)
{
	u32 own = own_isn(sk, role), peer = peer_isn(sk);

	return role == ROLE_SERVER ? flow_of(peer, own) : flow_of(own, peer);
}
