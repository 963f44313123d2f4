/* Counting records in place of sending them: all of them for a table, or a flood's in a stream. */
#pragma once
#include "phases.h"
#include "scratch.h"

#define FOLD_BUDGET 10 /* records of one sort in an epoch, which lasts a second */
#define IDENTITY_WORDS (sizeof(struct identity) / sizeof(u64))

struct tally {
	u64 count;
	u64 sum_ns;
	u64 max_ns;
};

/* A flood of events that differ only in their addresses and ports becomes one, with a count. */
struct fold {
	u64 sent; /* singly, within the budget */
	u64 folded;
	u8 laddr_differs, raddr_differs, lport_differs, rport_differs, nat_differs;
};

/* What a view groups by: its events; for metrics, all that gets no label of --by; open sockets. */
enum mask { MASK_EVENTS, MASK_UNLABELLED, MASK_SOCKETS };
EXPORT(enum, mask);

/* Ones in those fields. */
DEFINE_MAP(tally_mask, ARRAY, MASK_SOCKETS + 1, u32, struct identity);
DEFINE_MAP(tallies, HASH, 1 << 15, struct tally_key, struct tally);
/* Apart, so that a scan cannot take the room of the services that work. */
DEFINE_MAP(failure_tallies, HASH, 1 << 15, struct tally_key, struct tally);
/* For metrics: the ports that are counted by number. */
DEFINE_MAP(labelled_ports, HASH, 1 << 16, u32, u8);
DEFINE_MAP(port_labels_given, ARRAY, 1, u32, u64);
/* For metrics: the clients that are counted by address, and when each was last seen. */
DEFINE_MAP(named_clients, HASH, 1 << 16, struct address, u64);
DEFINE_MAP(named_failing_clients, HASH, 1 << 16, struct address, u64);
/* What the tallies have no room for, by outcome alone. */
DEFINE_MAP(other_tallies, HASH, 1 << 13, struct tally_key, struct tally);
DEFINE_MAP(folds, HASH, 1 << 10, struct tally_key, struct fold);
/* The first record that went into each fold, which stands for them all. */
DEFINE_MAP(fold_samples, HASH, 1 << 10, struct tally_key, struct record);

/* Rounds down to two digits, and from 30 up to a multiple of five: cmtrace/model/buckets.py. */
INLINE u64 bucket_of(u64 ns)
{
	u64 scale = 1;

	if (ns >= 1000000000) scale *= 100000000;
	if (ns / scale >= 100000) scale *= 10000;
	if (ns / scale >= 1000) scale *= 100;
	if (ns / scale >= 100) scale *= 10;

	u64 digits = ns / scale;

	return (digits < 30 ? digits : digits / 5 * 5) * scale;
}

INLINE void make_other(struct tally_key *key)
{
	ZERO(key->id.owner);
	ZERO(key->id.tuple);
	key->id.outcome.port = 0;
	key->id.tuple.netns = ~0u;
}

/* Gives false if there was no room at all. */
INLINE bool add_to_tally(struct tally_key *key, u64 ns)
{
	struct tally *tally = NULL;

	key->bucket_ns = bucket_of(ns);
	if (key->id.tuple.netns != ~0u)
		tally = key->id.outcome.evidence & EVIDENCE(FAILED) ?
				map_find_or_make(failure_tallies, key) : map_find_or_make(tallies, key);
	if (!tally) {
		make_other(key); /* it stays so, and the event's other phases go to the same table */
		tally = map_find_or_make(other_tallies, key);
	}
	if (!tally)
		return false;
	add_atomically(&tally->count, 1);
	add_atomically(&tally->sum_ns, ns);
	if (tally->max_ns < ns) /* if two CPUs race here, the maximum is still in its bucket */
		tally->max_ns = ns;
	return true;
}

/* Half of the labels are kept for ports that work, which a scan of closed ones cannot take. */
INLINE bool port_labelled(u32 port, bool failed)
{
	u64 *labels = map_single(port_labels_given);
	u32 limit = failed ? (SETTINGS.tcp.max_ports + 1) / 2 : SETTINGS.tcp.max_ports;

	if (!port || map_find(labelled_ports, &port))
		return true;
	if (!labels || *labels >= limit)
		return false;
	if (!map_store(labelled_ports, &port, labels, BPF_NOEXIST))
		add_atomically(labels, 1);
	return map_find(labelled_ports, &port);
}

/* Any number of strangers can connect. Past the first, they share an address that none can have,
 * so that they neither fill the tallies nor give Python a row each: cmtrace/model/batch.py. */
INLINE void limit_clients(struct address *client, bool failed, u64 now)
{
	u32 *words = client->words;

	if (!(words[0] | words[1] | words[2] | words[3]) || !ip_version(client))
		return; /* not grouped by, or not known */

	u64 *seen_ns = failed ? map_find_or_make(named_failing_clients, client) :
				map_find_or_make(named_clients, client);

	if (seen_ns) {
		*seen_ns = now;
		return;
	}
	words[0] = ~0u;
	words[1] = words[2] = words[3] = 0;
}

/* Clears the fields that the view does not group by. */
INLINE void mask_identity(struct identity *id, u32 which)
{
	u64 *mask = map_find(tally_mask, &which), *words = (u64 *)id;

	if (!mask)
		return;
#pragma unroll
	for (u32 i = 0; i < IDENTITY_WORDS; i++)
		words[i] &= mask[i];
}

INLINE void count_record(struct record *record, struct tally_key *key)
{
	u8 kind = record->id.outcome.kind;
	bool failed = record->id.outcome.evidence & EVIDENCE(FAILED);
	bool for_metrics = SETTINGS.tcp.max_ports;
	bool opening = kind == KIND_CONNECT || kind == KIND_ACCEPT;
	bool timed = SETTINGS.tcp.timing && opening && !(for_metrics && failed);
	bool labelled = opening || record->id.outcome.evidence & ANY_PROBLEM;
	u32 first_phase = kind == KIND_CONNECT ? PHASE_HANDSHAKE : PHASE_ACCEPT_QUEUE;

	mask_identity(&key->id, for_metrics && !labelled ? MASK_UNLABELLED : MASK_EVENTS);
	if (for_metrics && !port_labelled(key->id.outcome.port, failed)) {
		key->other_port = true;
		key->id.outcome.port = key->id.tuple.lport = key->id.tuple.rport = 0;
	}
	if (for_metrics && key->id.outcome.role == ROLE_SERVER)
		limit_clients(&key->id.tuple.raddr, failed, record->time_ns);

	/* A table counts the event by its first duration, which saves a look-up. Metrics count it
	 * apart, or each set of labels would have a row for each bucket. */
	key->phase = timed && !for_metrics && record->elapsed_ns ? first_phase : PHASE_NONE;
	if (!add_to_tally(key, key->phase == PHASE_NONE ? 0 : record->elapsed_ns)) {
		COUNT(lost);
		return;
	}
	if (timed && for_metrics) {
		if (key->id.tuple.netns != ~0u)
			mask_identity(&key->id, MASK_UNLABELLED);
		key->phase = first_phase;
		if (record->elapsed_ns && !add_to_tally(key, record->elapsed_ns))
			COUNT_FULL(DURATIONS);
	}

	struct phases *phases = timed && SETTINGS.tcp.phases ? FIND_SECTION(record, phases) : NULL;

	if (!phases)
		return;
	if (for_metrics)
		key->id.outcome.port = 0; /* they have only the handshake by port */
#pragma nounroll
	for (u32 phase = 0; phase < CONNECT_PHASES; phase++) {
		key->phase = phase;
		if (phase != PHASE_HANDSHAKE && phases->ns[phase] >= 0 &&
		    !add_to_tally(key, phases->ns[phase]))
			COUNT_FULL(DURATIONS);
	}
}

/* These are the events that a stranger, or a server in a loop, can cause without limit. */
INLINE bool may_fold(const struct record *record)
{
	const struct outcome *outcome = &record->id.outcome;

	return outcome->kind == KIND_REJECT ||
	       (outcome->kind == KIND_ACCEPT && outcome->evidence & EVIDENCE(FAILED)) ||
	       (outcome->kind == KIND_MESSAGE && !record->conn);
}

/* Whether the record was past its budget, and so is now part of a count. Without room for
 * the count, it goes to the ring like any other. */
INLINE bool folded(struct record *record, struct tally_key *key)
{
	struct tuple *tuple = &record->id.tuple;

	ZERO(key->id.tuple);
	key->id.tuple.netns = tuple->netns;
	key->id.outcome.port = 0;
	key->bucket_ns = record->devices;

	struct fold *fold = map_find_or_make(folds, key);

	if (!fold)
		return false;
	if (fold->sent < FOLD_BUDGET) {
		add_atomically(&fold->sent, 1);
		return false;
	}
	if (!fold->folded)
		map_store(fold_samples, key, record, BPF_NOEXIST);

	struct record *sample = map_find(fold_samples, key);

	if (!sample)
		return false;

	struct tuple *first = &sample->id.tuple;

	add_atomically(&fold->folded, 1);
	if (!same_address(&first->laddr, &tuple->laddr))
		fold->laddr_differs = true;
	if (!same_address(&first->raddr, &tuple->raddr))
		fold->raddr_differs = true;
	if (first->lport != tuple->lport)
		fold->lport_differs = true;
	if (first->rport != tuple->rport)
		fold->rport_differs = true;
	if (sample->translated.lport != record->translated.lport ||
	    (sample->translated.lport &&
	     !same_address(&sample->translated.laddr, &record->translated.laddr)))
		fold->nat_differs = true;
	return true;
}
