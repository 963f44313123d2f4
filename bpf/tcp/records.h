/* The record of one event: a head that every event has, and then the sections that this one needs.
 * Python reads these layouts and constants from the object's BTF. */
#pragma once
#include "../owners.h"
#include "kernel.h"

/* Evidence is one bit for something that the kernel saw. Python names the cause from it. Each is
 * declared beside the code that finds it, with a number up to 63. */
#define DEFINE_EVIDENCE(name, number) DEFINE_CONSTANT(evidence, name, number)
#define EVIDENCE(name) (1ull << evidence_##name)

DEFINE_EVIDENCE(FAILED, 0);
DEFINE_EVIDENCE(RETRIED, 1);
DEFINE_EVIDENCE(AT_ONCE, 3); /* the call failed before any packet left */
DEFINE_EVIDENCE(RESET_RECEIVED, 7);
DEFINE_EVIDENCE(ICMP, 8);
DEFINE_EVIDENCE(INCOMPLETE, 16); /* a drop that would explain this may have gone unrecorded */
DEFINE_EVIDENCE(BY_CONNTRACK, 29); /* it was dropped after NAT, as its entry was being added */
DEFINE_EVIDENCE(LOSSY, 33);        /* much of its data had to be sent again */
#define ANY_PROBLEM (EVIDENCE(FAILED) | EVIDENCE(RETRIED) | EVIDENCE(LOSSY))

enum role { ROLE_NONE, ROLE_CLIENT, ROLE_SERVER };
enum segment { SEGMENT_NONE, SEGMENT_SYN, SEGMENT_SYN_ACK, SEGMENT_RST, SEGMENT_ACK };
enum hook {
	HOOK_NONE,
	HOOK_PREROUTING,
	HOOK_INPUT,
	HOOK_FORWARD,
	HOOK_OUTPUT,
	HOOK_POSTROUTING,
	HOOK_BRIDGE,
};
EXPORT(enum, role);
EXPORT(enum, hook);
EXPORT(enum, segment);

/* What happened: all that decides the cause. It has few distinct values, so tables count by it. */
struct outcome {
	u64 evidence;
	u32 drop_reason;
	u16 error;
	u8 kind;
	u8 role;
	u8 segment;
	u8 hook; /* where a packet was dropped */
	u8 old_state;
	u8 new_state;
	u16 port; /* the server's, whichever end this is; last, as it decides no cause */
};

/* What happened, to whom, and where. */
struct identity {
	struct owner owner; /* Python looks this and the outcome up at once */
	struct outcome outcome;
	struct tuple tuple;
};

/* A section is this, and then a struct that is padded to 8 bytes. */
struct section_head {
	u32 type;
	u32 length; /* of the whole section */
};
EXPORT(struct, section_head);

#define ALL_SECTIONS_BYTES 512 /* a power of two */
#define LARGEST_SECTION_BYTES 256

/* The other end, if it is on this kernel. All zeroes is one that is not known. */
struct peer {
	u32 pid; /* as in struct owner */
	u32 netns;
	char comm[16];
} COPIED_IN_WORDS;

struct record {
	u64 time_ns;
	u64 conn;
	u64 flow;
	u64 elapsed_ns; /* the handshake, queue, life or state, by kind; 0 if not known */
	struct identity id;
	u8 sections[ALL_SECTIONS_BYTES];
	u64 length; /* of the sections in use; no more of the record than those is sent */
	u64 devices; /* the indexes of those by which a dropped packet came and was to go */
	struct peer peer;
	struct tuple translated; /* id.tuple beyond NAT; its ports are 0 if there is none */
};
#define HEAD_BYTES OFFSET(struct record, sections)

/* Makes a struct a section, with a number that no other has. Python copies each member to the
 * event's field of the same name, if there is one; a negative number is a value that is not known. */
#define DEFINE_SECTION(name, number)                                                       \
	_Static_assert(SECTION_BYTES(name) <= LARGEST_SECTION_BYTES, "too large a section"); \
	DEFINE_CONSTANT(section, name, number);                                            \
	EXPORT(struct, name)
#define SECTION_BYTES(name) (sizeof(struct section_head) + (sizeof(struct name) + 7) / 8 * 8)

/* Appends a section of zeroes, and gives its struct. */
#define ADD_SECTION(record, name) ADD_SECTION_AS(record, name, section_##name)
#define ADD_SECTION_AS(record, name, type)                                         \
	({                                                                         \
		struct section_head *head_ = section_at(record, (record)->length); \
		__builtin_memset(head_, 0, SECTION_BYTES(name));                   \
		*head_ = (struct section_head){ type, SECTION_BYTES(name) };       \
		(record)->length += SECTION_BYTES(name);                           \
		(struct name *)(head_ + 1);                                        \
	})
#define FIND_SECTION(record, name) ((struct name *)section_of_type(record, section_##name))

/* The mask shows the verifier a bound. A record that outgrows it is counted as lost. */
INLINE struct section_head *section_at(struct record *record, u64 offset)
{
	return (struct section_head *)&record->sections[offset & (ALL_SECTIONS_BYTES - 8)];
}

INLINE void *section_of_type(struct record *record, u32 type)
{
	u64 offset = 0;

#pragma nounroll
	for (int tries = 0; tries < 12 && offset < record->length; tries++) {
		struct section_head *head = section_at(record, offset);

		if (head->type == type)
			return head + 1;
		offset += head->length;
	}
	return NULL;
}

INLINE void clear_record(struct record *record, u64 now)
{
	__builtin_memset(record, 0, HEAD_BYTES);
	record->length = record->devices = 0;
	record->peer.netns = 0;
	record->translated.lport = record->translated.rport = 0;
	record->time_ns = now;
}

INLINE void set_peer(struct peer *peer, const struct owner *owner, u32 netns)
{
	_Static_assert(OFFSET(struct owner, flags) == OFFSET(struct owner, comm) + 15, "copied whole");

	peer->pid = owner->pid;
	peer->netns = netns;
	__builtin_memcpy(peer->comm, __builtin_assume_aligned(owner->comm, 8), sizeof(peer->comm));
	peer->comm[15] = 0;
}

INLINE void copy_record(struct record *to, const struct record *from)
{
	u64 length = from->length;

	bpf_probe_read_kernel(to, HEAD_BYTES + (length & (ALL_SECTIONS_BYTES - 8)), from);
	to->length = length;
}

/* How often the SYN or SYN-ACK was sent again. */
struct resends {
	u32 retries;
};
DEFINE_SECTION(resends, 1);

INLINE void add_retries(struct record *record, u32 retries)
{
	if (!retries)
		return;
	record->id.outcome.evidence |= EVIDENCE(RETRIED);
	ADD_SECTION(record, resends)->retries = retries;
}
