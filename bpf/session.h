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
	KIND_STALL,
	KIND_SOCKET,
};
EXPORT(enum, kind);

/* Fixed before loading, so the verifier removes the code that a run does not use. */
struct settings {
	u32 kinds;   /* a bit for each enum kind */
	u32 filters; /* a bit for each enum filter */
	u64 slow_ns;
	u32 pid_namespace; /* the tracer's, or 0 for the initial one */
	u32 cpus;          /* one more than the highest number that a CPU can have */
	u32 ring_bytes;
	u32 v1_hierarchy; /* the number of cgroup v1's pids hierarchy, or 0 */
	u8 only_failed;
	u8 only_problems;
	u8 ip_version;
	u8 ancestors; /* recordings name the ancestors of each owner */
#ifdef PROTOCOL_SETTINGS
	PROTOCOL_SETTINGS;
#endif
};
DEFINE_SETTINGS;

/* What a full map may have had no room for. cmtrace/model/shortages.py has the remedies. */
enum shortage {
	SHORTAGE_CONNECTIONS,
	SHORTAGE_LISTENERS,
	SHORTAGE_OLDER_SOCKETS,
	SHORTAGE_CALLS,
	SHORTAGE_SETUPS,
	SHORTAGE_DURATIONS,
	SHORTAGE_PROCESSES,
	SHORTAGE_LINEAGES,
	SHORTAGE_CGROUPS,
	SHORTAGE_NAMESPACES,
	SHORTAGE_OPEN_COUNTS,
};
EXPORT(enum, shortage);

/* Mapped into the tracer's memory. */
struct session {
	u32 enabled;
	u32 epoch;         /* in the key of each count: Python raises it, and takes the older ones */
	u64 until_ns;      /* where --duration ends, or 0 */
	u64 lost;          /* events that passed the filters and found no room */
	u64 lost_evidence; /* connects of which a packet may have been dropped unrecorded */
	u64 rescued;       /* skipped runs that a stand-in program made up for */
	u64 gaps;          /* times that a socket had changed state, or a call had returned, unseen */
	u64 answer;        /* to what the tracer last asked, by a request or a marked system call */
	u64 refusals[16];  /* entries that a full map refused, by enum shortage */
};
DEFINE_MAP(session, ARRAY, 1, u32, struct session);

/* Zeroes from which to make a map's entry, as the stack is too small for most. */
struct blank {
	u64 words[56];
};
DEFINE_MAP(blank, ARRAY, 1, u32, struct blank);

#define COUNT(counter)                                               \
	({                                                           \
		struct session *session_ = map_single(session);      \
		if (session_)                                        \
			add_atomically(&session_->counter, 1);       \
	})

#define COUNT_FULL(shortage) COUNT(refusals[SHORTAGE_##shortage])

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

INLINE bool tracing_at(const struct session *state, u64 time_ns)
{
	return state && state->enabled && (!state->until_ns || time_ns <= state->until_ns);
}

INLINE void answer(u64 value)
{
	struct session *state = map_single(session);

	if (state)
		state->answer = value;
}

/* Adds 1, and gives the sum. Linux 5.10 has no atomic that gives its result, so this looks before
 * and after, and gives 0 if another program added in between. No sum is given twice. */
INLINE u64 add_one(u64 *counter)
{
	u64 before = *(volatile u64 *)counter;

	add_atomically(counter, 1);
	return *(volatile u64 *)counter == before + 1 ? before + 1 : 0;
}

DEFINE_MAP(conn_counters, PERCPU_ARRAY, 1, u32, u64);

/* Each CPU counts by itself, so only an interrupt at that very moment costs another try. */
INLINE u64 next_conn_number(void)
{
	u64 *counter = map_single(conn_counters);
	u64 count = counter ? add_one(counter) ?: add_one(counter) : 0;

	return count ? (count - 1) * SETTINGS.cpus + bpf_get_smp_processor_id() + 1 : 0;
}

#define WAKE_MARGIN_BYTES 2048

/* A wake-up costs more than all the rest, and the reader looks on a timer anyway. So wake it only
 * as the ring passes an eighth full; the margin covers other CPUs that submit at the same time. */
INLINE u64 wake_flag(void *ring)
{
	u64 past_mark = bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) - SETTINGS.ring_bytes / 8;

	return past_mark < WAKE_MARGIN_BYTES ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP;
}
