/* Where a request that is turned away came from: its client if that is on this kernel, and what the
 * client had asked for before NAT. */
#pragma once
#include "conns.h"

struct hidden_client {
	struct sock *sk;
	struct owner owner;
};
/* By sequence number, the clients that have no entry. A timer sends their later SYNs, and by then
 * nothing leads to their owner. */
DEFINE_MAP(hidden_clients, LRU_HASH, 1 << 10, u32, struct hidden_client);

/* A stranger's SYN, or a closed socket's memory, does not pass. */
INLINE bool has_sent(struct sock *sk, u32 seq, const struct sender *sender, u64 now)
{
	return sk && READ(TCP_SOCK(sk)->snd_una) == seq && state_of(sk) != TCP_CLOSE &&
	       sent_by(sk, sender, now);
}

/* Gives the socket that sent the scratch's packet, or NULL, and fills in its owner. */
INLINE struct sock *find_sender(struct scratch *scratch, struct owner *owner)
{
	u32 seq = scratch->packet.seq;
	struct sender sender = sender_of(&scratch->packet, false);
	struct connector *last = map_single(last_connect);
	struct hidden_client *hidden = map_find(hidden_clients, &seq);
	struct sock **awaited_socket = map_find(awaited_sockets, &seq);
	struct sock *sk = hidden         ? hidden->sk :
			  awaited_socket ? *awaited_socket :
			  last           ? last->sk : NULL;

	if (!has_sent(sk, seq, &sender, scratch->record.time_ns))
		return NULL;

	struct conn *conn = find_conn(sk);

	if (conn) {
		*owner = conn->owner;
		return sk;
	}
	hidden = map_find(hidden_clients, &seq);
	if (!hidden && last && last->sk == sk && (hidden = map_make(hidden_clients, &seq, BPF_ANY))) {
		hidden->sk = sk;
		connector_owner(&hidden->owner, last);
	}
	if (hidden)
		*owner = hidden->owner;
	return sk;
}

/* For the record of a reject. The client's own tuple is the best witness, as conntrack knows only
 * of one namespace's NAT at a time. */
SUBPROGRAM int add_origin(u32 slot)
{
	struct scratch *scratch = map_find(scratches, &slot);

	if (!scratch)
		return 0;

	struct record *record = &scratch->record;
	struct tuple *asked = &scratch->other_tuple;
	struct owner *owner = &scratch->key.id.owner;
	u32 isn = scratch->packet.seq - (record->id.outcome.segment == SEGMENT_ACK);

	ZERO(*owner);

	struct sock *sk = find_sender(scratch, owner);

	if (sk) {
		read_tuple(asked, sk);
		set_peer(&record->peer, owner, asked->netns);
		swap_ends(asked);
	} else if (!any_translations() ||
		   !find_translation(asked, &record->id.tuple, ROLE_SERVER, isn)) {
		return 0;
	}
	if (same_ends(asked, &record->id.tuple))
		record->translated.lport = record->translated.rport = 0;
	else
		record->translated = *asked;
	return 0;
}
