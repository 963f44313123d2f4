/* Newer kernels can preempt a tracepoint's program, and then skip it for the CPU's other tasks. So
 * a second program follows it on the same tracepoint, and takes the runs that it missed. */
#pragma once
#include "calls.h"

/* The object that the first program has just handled, for the second to find. */
DEFINE_MAP(rdma_handled, HASH, 1 << 12, struct call_key, u64);

/* With no room to say so, the first program leaves the run to the second. */
INLINE bool claim_run(enum site site, u64 object)
{
	struct call_key key = this_call(site);

	return !map_store(rdma_handled, &key, &object, BPF_ANY);
}

/* A claim for another object is left from a run in which the second program was the one skipped. */
INLINE bool run_was_skipped(enum site site, u64 object)
{
	struct call_key key = this_call(site);
	u64 *claim = map_find(rdma_handled, &key);
	bool skipped = !claim || *claim != object;

	map_delete(rdma_handled, &key);
	if (skipped)
		COUNT(rescued);
	return skipped;
}

#define ON_TRACEPOINT_WITH_STAND_IN(name, site, action)               \
	ON_TRACEPOINT(name, if (claim_run(AT_##site, ARG(0))) action) \
	ON_TRACEPOINT(skipped_##name, if (run_was_skipped(AT_##site, ARG(0))) action)
