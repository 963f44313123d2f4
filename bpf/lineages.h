/* Who descends from whom, for recordings. It is noted at each fork, as a process whose parent has
 * exited no longer shows where it came from. */
#pragma once
#include "kernel.h"
#include "session.h"

/* A pid has at most 22 bits. Above them goes its life: how often the tracer has seen it given out.
 * The two together are a process's id. */
enum id_layout { ID_PID_BITS = 22 };
EXPORT(enum, id_layout);

#define PIDS_IN_BLOCK 4096

struct pid_block {
	u8 lives[PIDS_IN_BLOCK];
};
DEFINE_MAP(pid_lives, ARRAY, (1 << ID_PID_BITS) / PIDS_IN_BLOCK, u32, struct pid_block);

/* The ids of a process's parent, that one's parent, and so on. */
struct lineage {
	u32 ids[32];
};

/* By id. Python adds the processes that are older than the tracer. */
DEFINE_MAP(lineages, HASH, 1 << 15, u32, struct lineage);
/* A process may be gone before Python reads its events. */
DEFINE_MAP(ended_lineages, LRU_HASH, 1 << 14, u32, struct lineage);

INLINE u8 *life_of_pid(u32 pid)
{
	u32 index = pid / PIDS_IN_BLOCK;
	struct pid_block *block = map_find(pid_lives, &index);

	return block ? &block->lives[pid % PIDS_IN_BLOCK] : NULL;
}

INLINE u32 process_id(u32 pid)
{
	u8 *life = SETTINGS.ancestors ? life_of_pid(pid) : NULL;

	return life ? pid | (u32)*life << ID_PID_BITS : pid;
}

INLINE void begin_lineage(u32 parent_pid, u32 child_pid)
{
	u8 *life = child_pid ? life_of_pid(child_pid) : NULL;

	if (!life)
		return;
	*life = *life % 255 + 1; /* 0 is for a process that is older than the tracer */

	u32 parent = process_id(parent_pid), child = process_id(child_pid);
	struct lineage *lineage = map_make(lineages, &child, BPF_ANY);
	struct lineage *above = map_find(lineages, &parent);

	if (!lineage) {
		COUNT_FULL(LINEAGES);
		return;
	}
	lineage->ids[0] = parent;
	if (above)
		bpf_probe_read_kernel(&lineage->ids[1], sizeof(*above) - sizeof(u32), above);
}

INLINE void end_lineage(u32 pid)
{
	u32 id = process_id(pid);
	struct lineage *lineage = map_find(lineages, &id);

	if (!lineage)
		return;
	map_store(ended_lineages, &id, lineage, BPF_ANY);
	map_delete(lineages, &id);
}
