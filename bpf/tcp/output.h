/* Where a record goes: through the filters, then to the ring, a fold or a table of counts. */
#pragma once
#include "records.h"

#define FOLD_BUDGET 10 /* records of one sort in an epoch, which lasts a second */
#define IDENTITY_WORDS (sizeof(struct identity) / sizeof(u64))

struct tally_key {
	struct identity id;
	u64 bucket_ns;
	u32 phase;
	u32 epoch;
};

struct tally {
	u64 count;
	u64 sum_ns;
	u64 max_ns;
};

struct fold {
	u64 seen;
	u64 folded;
	u8 laddr_differs, raddr_differs, lport_differs, rport_differs;
	struct record first;
};

DEFINE_RING(tcp_ring);
/* Ones in the fields that the view groups by. */
DEFINE_MAP(tally_mask, ARRAY, 1, u32, struct identity);
DEFINE_MAP(tallies, HASH, 1 << 15, struct tally_key, struct tally);
/* What `tallies` has no room for, by verdict alone. */
DEFINE_MAP(other_tallies, HASH, 1 << 13, struct tally_key, struct tally);
DEFINE_MAP(folds, HASH, 1 << 10, struct tally_key, struct fold);

/* Rounds down to two digits, and from 30 up to a multiple of five: cmtrace/buckets.py. */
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

INLINE void add_to_tally(struct tally_key *key, u64 ns)
{
	key->bucket_ns = bucket_of(ns);

	struct tally *tally = map_find_or_make(tallies, key);

	if (!tally) {
		/* The next phases of this event follow it there. */
		ZERO(key->id.owner);
		ZERO(key->id.place);
		key->id.port = 0;
		key->id.place.netns = ~0u;
		tally = map_find_or_make(other_tallies, key);
	}
	if (!tally) {
		COUNT(lost);
		return;
	}
	__sync_fetch_and_add(&tally->count, 1);
	__sync_fetch_and_add(&tally->sum_ns, ns);

	/* If another CPU has raised the maximum meanwhile, its value goes back in the next round. */
	for (int round = 0; round < 4 && tally->max_ns < ns; round++)
		ns = exchange(&tally->max_ns, ns);
}

INLINE void count_record(struct record *record, struct tally_key *key)
{
	u64 *mask = map_single(tally_mask), *words = (u64 *)&key->id;
	u8 kind = record->id.verdict.kind;
	bool timed = SETTINGS.timing && (kind == KIND_CONNECT || kind == KIND_ACCEPT);

	if (!mask)
		return;
#pragma unroll
	for (u32 i = 0; i < IDENTITY_WORDS; i++)
		words[i] &= mask[i];

	/* The event is counted by its first duration, which saves a look-up. */
	key->phase = PHASE_NONE;
	if (timed && record->elapsed_ns)
		key->phase = kind == KIND_CONNECT ? PHASE_HANDSHAKE : PHASE_ACCEPT_QUEUE;
	add_to_tally(key, key->phase == PHASE_NONE ? 0 : record->elapsed_ns);

	if (!timed || !SETTINGS.phases || !record->phases_ns[PHASE_SETUP])
		return;
#pragma nounroll
	for (u32 phase = 0; phase < CONNECT_PHASES; phase++) {
		u64 ns = record->phases_ns[phase];
		bool zero_counts = phase == PHASE_RUNQUEUE &&
				   record->id.verdict.signs & SIGN_RUNQUEUE_KNOWN;

		key->phase = phase;
		if (phase != PHASE_HANDSHAKE && (ns || zero_counts))
			add_to_tally(key, ns);
	}
}

/* What a stranger or a looping server can cause without limit. */
INLINE bool may_fold(const struct record *record)
{
	const struct verdict *verdict = &record->id.verdict;

	return verdict->kind == KIND_REJECT ||
	       (verdict->kind == KIND_ACCEPT && verdict->signs & SIGN_FAILED) ||
	       (verdict->kind == KIND_MESSAGE && !record->conn);
}

/* Whether the record was past its budget, and so is now part of a count. */
INLINE bool folded(struct record *record, struct tally_key *key)
{
	struct place *place = &record->id.place;

	ZERO(key->id.place);
	key->id.place.netns = place->netns;
	key->id.port = 0;

	struct fold *fold = map_find_or_make(folds, key);

	if (!fold) {
		COUNT(lost);
		return true;
	}
	if (fetch_and_add(&fold->seen, 1) < FOLD_BUDGET)
		return false;
	if (!fetch_and_add(&fold->folded, 1))
		fold->first = *record;

	struct place *first = &fold->first.id.place;

	if (!same_address(&first->laddr, &place->laddr))
		fold->laddr_differs = true;
	if (!same_address(&first->raddr, &place->raddr))
		fold->raddr_differs = true;
	if (first->lport != place->lport)
		fold->lport_differs = true;
	if (first->rport != place->rport)
		fold->rport_differs = true;
	return true;
}

INLINE bool record_wanted(const struct record *record)
{
	const struct identity *id = &record->id;

	if (!kind_wanted(id->verdict.kind))
		return false;
	if (SETTINGS.only_failed && !(id->verdict.signs & SIGN_FAILED))
		return false;
	if (SETTINGS.only_problems && !(id->verdict.signs & (SIGN_FAILED | SIGN_RETRIED)))
		return false;
	if (SETTINGS.slow_ns &&
	    (id->verdict.kind != KIND_CONNECT || record->elapsed_ns < SETTINGS.slow_ns))
		return false;
	return owner_wanted(&id->owner, id->place.netns) && place_wanted(&id->place);
}

SUBPROGRAM int emit(struct record *record)
{
	struct session *state = map_single(session);

	if (!record || !state || !state->enabled || !record_wanted(record))
		return 0;

	struct identity *id = &record->id;

	id->port = id->verdict.role == ROLE_CLIENT ? id->place.rport :
		   id->verdict.role == ROLE_SERVER ? id->place.lport : 0;
	if (SETTINGS.counting || may_fold(record)) {
		struct tally_key key = { .id = *id, .epoch = state->epoch };

		if (SETTINGS.counting) {
			count_record(record, &key);
			return 0;
		}
		if (folded(record, &key))
			return 0;
	}
	if (SETTINGS.phases)
		submit(MAP(tcp_ring), record, sizeof(*record));
	else
		submit(MAP(tcp_ring), record, __builtin_offsetof(struct record, phases_ns));
	return 0;
}
