/* What the loader tells the programs, and what they tell it outside of records. */
#pragma once
#include "engine.h"

enum kind {
	KIND_LISTEN,
	KIND_CONNECT,
	KIND_ACCEPT,
	KIND_REJECT,
	KIND_CLOSE,
	KIND_STATE,
	KIND_MESSAGE,
	KIND_CALL,
};
EXPORT(enum, kind);

/* Fixed before loading, so the verifier removes the code that a run does not use. */
struct settings {
	u32 kinds;   /* a bit for each enum kind */
	u32 filters; /* a bit for each enum filter */
	u64 slow_ns;
	u32 pid_namespace; /* the tracer's, or 0 for the initial one */
	s32 canary;        /* the bad argument by which the tracer marks calls of its own */
	u8 only_failed;
	u8 only_problems;
	u8 ip_version;
	u8 ancestors;
	u8 call_hooks; /* something sees the socket calls return */
	u8 phases;
	u8 counting; /* events go to a table, not to the ring */
	u8 timing;   /* and so do their durations */
	/* The kernel's numbers for drop reasons differ from version to version. */
	u32 drop_not_specified;
	u32 drop_netfilter;
	u32 drop_neighbor;
	u32 drop_other_host;
	u32 drop_purge;
};
DEFINE_SETTINGS;

/* Mapped into the tracer's memory. */
struct session {
	u32 enabled;
	u32 epoch; /* the half of the tables being written, while Python empties the other */
	u64 last_conn;
	u64 lost;      /* events that passed the filters and found no room */
	u64 untracked; /* entries that a full map refused */
	u64 rescued;   /* skipped runs that a stand-in program made up for */
	u64 gaps;      /* times that a socket had changed state, or a call had returned, unseen */
	u64 answer;    /* to what the tracer last asked, by a request or a marked system call */
};
DEFINE_MAP(session, ARRAY, 1, u32, struct session);

/* Zeroes from which to make a map's entry, as the stack is too small for most. */
struct blank {
	u64 words[48];
};
DEFINE_MAP(blank, ARRAY, 1, u32, struct blank);

#define COUNT(counter)                                               \
	({                                                           \
		struct session *session_ = map_single(session);      \
		if (session_)                                        \
			__sync_fetch_and_add(&session_->counter, 1); \
	})

/* Gives a zeroed entry; with BPF_NOEXIST, the present one if there is one. NULL if the map is full. */
#define map_make(map, key, flags)                           \
	({                                                  \
		void *blank_ = map_single(blank);           \
		if (blank_)                                 \
			map_store(map, key, blank_, flags); \
		map_find(map, key);                         \
	})
#define map_find_or_make(map, key) (map_find(map, key) ?: map_make(map, key, BPF_NOEXIST))

INLINE bool kind_wanted(enum kind kind)
{
	return SETTINGS.kinds >> kind & 1;
}

INLINE void answer(u64 value)
{
	struct session *state = map_single(session);

	if (state)
		state->answer = value;
}

INLINE u64 next_conn_number(void)
{
	struct session *state = map_single(session);

	return state ? fetch_and_add(&state->last_conn, 1) + 1 : 0;
}

/* A wake-up costs more than all the rest, and the reader looks on a timer anyway. So wake it only
 * as the ring passes an eighth full; the margin covers other CPUs that submit at the same time. */
INLINE u64 wake_flag(void *ring, u64 size)
{
	u64 past_mark = bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) -
			bpf_ringbuf_query(ring, BPF_RB_RING_SIZE) / 8;

	return past_mark < 4 * size ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP;
}

INLINE void submit(void *ring, void *record, u64 size)
{
	if (bpf_ringbuf_output(ring, record, size, wake_flag(ring, size)))
		COUNT(lost);
}
