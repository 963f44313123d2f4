/* Where a program builds its record, which is too large for the BPF stack. */
#pragma once
#include "packets.h"

/* One program can interrupt another on a CPU, so each has a slot of its own. Before Linux 6.1 a
 * tracepoint's program can also interrupt itself, and then takes the spare. */
#define SCRATCH_SLOTS 32
enum { SPARE_SLOT, SLOT_ORIGIN = __COUNTER__ };

/* The key of a count: see tallies.h. */
struct tally_key {
	struct identity id;
	u64 bucket_ns;
	u16 phase;
	u16 other_port; /* for metrics, one that has no label */
	u32 epoch;
};

struct scratch {
	struct record record;
	u8 margin[LARGEST_SECTION_BYTES]; /* the verifier assumes that any section may come last */
	struct tally_key key;
	/* A subprogram takes only numbers, and has little stack, so it finds these here. */
	struct packet packet;
	struct tuple tuple, other_tuple;
	u32 slot;
	u32 outbox_length;
	u32 submitted;
	volatile u32 inferred_reason; /* read from here, it is one case to the verifier, not twenty */
	volatile u32 busy;
};
DEFINE_MAP(scratches, PERCPU_ARRAY, SCRATCH_SLOTS, u32, struct scratch);

INLINE struct scratch *take_scratch(u32 slot)
{
	struct scratch *scratch = map_find(scratches, &slot);

	if (scratch && scratch->busy) {
		slot = SPARE_SLOT;
		scratch = map_find(scratches, &slot);
	}
	if (!scratch || scratch->busy) {
		COUNT(gaps);
		return NULL;
	}
	scratch->busy = true;
	asm volatile("" ::: "memory");
	scratch->slot = slot;
	return scratch;
}

/* For a record that WITH_RECORD gave. */
INLINE struct scratch *scratch_of(struct record *record)
{
	return (struct scratch *)record;
}

INLINE u32 slot_of(struct record *record)
{
	return scratch_of(record)->slot;
}

/* For an entry point: runs the statement with a `record` to fill. Each use takes a slot. The
 * statement may emit at most `most` records: see output.h. */
#define WITH_RECORDS(most, ...)                                               \
	({                                                                    \
		enum { slot_ = __COUNTER__ - SLOT_ORIGIN };                   \
		_Static_assert(slot_ < SCRATCH_SLOTS, "raise SCRATCH_SLOTS"); \
		struct scratch *scratch_ = take_scratch(slot_);               \
		if (scratch_) {                                               \
			struct record *record = &scratch_->record;            \
			__VA_ARGS__;                                          \
			empty_outbox(scratch_, most);                         \
			asm volatile("" ::: "memory");                        \
			scratch_->busy = false;                               \
		}                                                             \
	})
#define WITH_RECORD(...) WITH_RECORDS(3, __VA_ARGS__)
