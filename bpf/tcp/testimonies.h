/* What an end that fails leaves for the other end's event, whatever the filters hide. Python looks
 * it up, as by then the reset has arrived and both ends have left theirs. */
#pragma once
#include "closes.h"
#include "drops.h"

/* Without an entry, the owner is known only if it is closing the socket, or is older than we are. */
INLINE void find_closer(struct owner *owner, const struct outcome *outcome, u32 inode)
{
	u64 by_a_call = EVIDENCE(UNREAD) | EVIDENCE(LINGER) | EVIDENCE(NOT_ACCEPTED);
	struct owner *preexisting = map_find(inode_owners, &inode);

	if (preexisting)
		*owner = *preexisting;
	else if (!outcome->error && outcome->evidence & by_a_call && outcome->old_state != TCP_SYN_RECV)
		running_owner(owner);
	if (!(owner->flags & OWNER_PROCESS))
		ZERO(*owner);
}

/* `trouble` is that of trouble_evidence(), or of left_request_evidence(). */
SUBPROGRAM int testify(u32 slot, u64 sk_address, u32 old, u32 new, u64 trouble)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sock *sk = (struct sock *)sk_address;
	struct conn *conn = find_conn(sk);

	if (!scratch)
		return 0;

	struct record *record = &scratch->record;
	struct identity *id = &record->id;
	/* The stack has no room for these two, and the record is not in use. */
	struct totals *totals = (struct totals *)record->sections;
	struct testimony *testimony = (struct testimony *)(totals + 1);

	clear_record(record, bpf_ktime_get_ns());
	id->outcome.evidence = trouble;
	if (!judge_ending(&id->outcome, totals, conn, sk, old, new) && !trouble)
		return 0;
	id->outcome.kind = KIND_CLOSE;
	id->outcome.role = conn ? conn->role : role_of(sk);
	testimony->inode = inode_of(sk);
	testimony->signal = trouble & EVIDENCE(DIED) ? fatal_signal() : 0;
	if (trouble & EVIDENCE(DIED))
		running_owner(&id->owner);
	else if (conn)
		id->owner = conn->owner;
	else
		find_closer(&id->owner, &id->outcome, testimony->inode);
	read_tuple(&testimony->tuple, sk);
	set_peer(&testimony->owner, &id->owner, testimony->tuple.netns);
	testimony->time_ns = record->time_ns;
	testimony->unread_bytes = totals->unread_bytes;
	testimony->bytes_received = totals->bytes_received;

	u64 key = testimony_key(flow_of_socket(sk, id->outcome.role), id->outcome.role);

	if (id->outcome.evidence & EVIDENCE(FAILED))
		judge_harm(scratch->slot, sk_address, 0, other_ends_key(key), false);
	testimony->outcome = id->outcome;

	struct testimony *earlier = map_find(testimonies, &key);
	u64 *last = map_single(last_testimony);

	if (last)
		*last = bpf_jiffies64();
	/* Whatever befalls a socket after its application has failed is only a result of that. */
	if (!earlier || !(earlier->outcome.evidence & EVIDENCE(FAILED)))
		map_store(testimonies, &key, testimony, BPF_ANY);
	key = key_of_tuple(&testimony->tuple);
	if (syn_met_old_socket(record->time_ns))
		map_store(testimonies, &key, testimony, BPF_ANY);
	return 0;
}

/* For a socket whose close is not reported. Most end with an exchange of FINs, and no error. */
INLINE bool may_have_failed(struct sock *sk, int old)
{
	return !fin_queued(old) || old == TCP_FIN_WAIT1 || READ(sk->sk_err);
}
