/* A SYN that meets an old socket with its addresses and ports. */
#pragma once
#include "flows.h"

#define OLD_SOCKET_RESET_NS 2000000000 /* how long after such a SYN the socket's end is noted */

DEFINE_EVIDENCE(OLD_SOCKET, 31); /* the SYN met a socket that has its tuple */

/* The old socket answers with an ACK, to which the client sends a reset. So it is soon gone, and
 * leaves its testimony under this key. */
struct old_socket {
	u64 key;
	struct address raddr;
	u16 rport;
};
DEFINE_SECTION(old_socket, 19);
DEFINE_MAP(old_socket_met_ns, ARRAY, 1, u32, u64);

INLINE u64 key_of_tuple(const struct tuple *tuple)
{
	u64 key = 0;

#pragma unroll
	for (u32 i = 0; i < sizeof(*tuple) / sizeof(u32); i++)
		key = scramble(key ^ ((const u32 *)tuple)[i]);
	return key | 1ull << 63; /* no flow is so large */
}

INLINE bool syn_met_old_socket(u64 now)
{
	u64 *met_ns = map_single(old_socket_met_ns);

	return met_ns && *met_ns && now - *met_ns < OLD_SOCKET_RESET_NS;
}

INLINE void add_old_socket(struct record *record)
{
	u64 *met_ns = map_single(old_socket_met_ns);

	if (met_ns)
		*met_ns = record->time_ns;
	record->id.outcome.evidence |= EVIDENCE(OLD_SOCKET);
	*ADD_SECTION(record, old_socket) = (struct old_socket){
		key_of_tuple(&record->id.tuple), record->id.tuple.raddr, record->id.tuple.rport };
}

INLINE bool is_refusal_by_old_socket(u32 reason)
{
	return reason == DROP_REASON(tcp_invalid_syn) || reason == DROP_REASON(tcp_rfc7323_paws) ||
	       reason == DROP_REASON(tcp_rfc7323_tw_paws);
}
