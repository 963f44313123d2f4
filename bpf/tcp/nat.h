/* What NAT made of a request. Only conntrack knows that if an end is on another host. */
#pragma once
#include "flows.h"
#include "packets.h"

/* Both tuples are as the client would see them. */
struct translation {
	struct tuple before;
	struct tuple after;
};

/* By the client's initial sequence number. An entry is needed only until the handshake ends. */
DEFINE_MAP(translations, LRU_HASH, 1 << 13, u32, struct translation);
/* Where nothing has been translated, nothing need be looked up. */
DEFINE_MAP(nat_seen, ARRAY, 1, u32, u64);

/* The packet's conntrack entry in this namespace, or NULL. */
INLINE struct nf_conn *conntrack_of(struct sk_buff *skb)
{
	return (struct nf_conn *)(conntrack_word(skb) & ~CONNTRACK_INFO_MASK);
}

/* The source is l, and the destination r. */
INLINE void read_conntrack_tuple(struct tuple *tuple, struct nf_conn *entry, bool reply)
{
	struct conntrack_tuple raw;

	bpf_probe_read_kernel(&raw, sizeof(raw), conntrack_tuple_at(entry, reply));
	tuple->laddr = raw.family == AF_INET ? ipv4_address(raw.source.words[0]) : raw.source;
	tuple->raddr = raw.family == AF_INET ? ipv4_address(raw.destination.words[0]) : raw.destination;
	tuple->lport = __builtin_bswap16(raw.source_port);
	tuple->rport = __builtin_bswap16(raw.destination_port);
}

/* The request with this number, as it is on the other side of NAT. `own` is how one end sees it,
 * and `other` gets the same orientation. */
INLINE bool find_translation(struct tuple *other, const struct tuple *own, enum role role, u32 isn)
{
	struct translation *found = map_find(translations, &isn);

	if (!found)
		return false;
	*other = role == ROLE_CLIENT ? found->after : found->before;
	if (role == ROLE_CLIENT)
		return same_ends(own, &found->before);
	swap_ends(other);
	return mirrored(own, &found->after);
}

INLINE bool any_translations(void)
{
	u64 *seen = map_single(nat_seen);

	return seen && *seen;
}

/* Runs for the first packet of each flow, when its NAT is settled. IPVS changes an entry's tuple
 * without marking it as NAT, so the tuples are compared. */
INLINE void on_conntrack_confirm(struct sk_buff *skb)
{
	struct nf_conn *entry = conntrack_of(skb);
	struct translation here;
	struct packet packet;

	if (!entry)
		return;
	read_conntrack_tuple(&here.before, entry, false);
	read_conntrack_tuple(&here.after, entry, true);
	if (mirrored(&here.before, &here.after) || !read_packet(&packet, skb) ||
	    segment_of(&packet) != SEGMENT_SYN)
		return;

	struct translation *earlier = map_find(translations, &packet.seq);
	u64 *seen = map_single(nat_seen);

	swap_ends(&here.after);
	here.before.netns = here.after.netns = 0;
	if (earlier && same_ends(&earlier->after, &here.before))
		earlier->after = here.after; /* another namespace has translated it already */
	else
		map_store(translations, &packet.seq, &here, BPF_ANY);
	if (seen && !*seen)
		*seen = true;
}

ON_ENTRY(__nf_conntrack_confirm, on_conntrack_confirm(PTR(0)))
