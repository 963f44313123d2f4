/* Where a record goes: through the filters, then to the ring, a fold or a table of counts. */
#pragma once
#include "tallies.h"

/* Where in the ring a record would have gone, and when. */
struct ring_place {
	u64 position;
	u64 time_ns;
};

DEFINE_RING(tcp_ring);
/* The records that the ring refused though it had room. Python reads them in their places. */
DEFINE_MAP(turned_away, HASH, 1 << 10, struct ring_place, struct record);

/* By all the filters but that on its kind. */
INLINE bool record_wanted(const struct record *record)
{
	const struct identity *id = &record->id;

	if (SETTINGS.only_failed && !(id->outcome.evidence & EVIDENCE(FAILED)))
		return false;
	if (SETTINGS.only_problems && !(id->outcome.evidence & ANY_PROBLEM))
		return false;
	if (SETTINGS.slow_ns &&
	    (id->outcome.kind != KIND_CONNECT || record->elapsed_ns < SETTINGS.slow_ns))
		return false;
	return owner_wanted(&id->owner, id->tuple.netns) &&
	       ends_wanted(&id->tuple, record->translated.lport ? &record->translated : &id->tuple);
}

/* So many short records fit in wake_flag()'s margin twice, and one look at the ring serves them all. */
#define WAKES_ONE_IN 4
#define SHORT_SECTIONS_BYTES 128

/* A kprobe inside a function is a breakpoint, which x86 treats as an NMI. There the kernel does not
 * wait for the ring's lock, and refuses the record if another CPU holds that. */
INLINE void submit(struct record *record)
{
	u64 length = *(volatile u64 *)&record->length & (ALL_SECTIONS_BYTES - 8);
	void *ring = MAP(tcp_ring);
	bool may_wake = length > SHORT_SECTIONS_BYTES || !(scratch_of(record)->submitted++ % WAKES_ONE_IN);

	if (!bpf_ringbuf_output(ring, record, HEAD_BYTES + length,
				may_wake ? wake_flag(ring) : BPF_RB_NO_WAKEUP))
		return;

	bool full = bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) + sizeof(*record) >= SETTINGS.ring_bytes;
	struct ring_place place = { bpf_ringbuf_query(ring, BPF_RB_PROD_POS), bpf_ktime_get_ns() };

	if (full || map_store(turned_away, &place, record, BPF_NOEXIST))
		COUNT(lost);
}

/* For recordings, in a namespace that has the number of an earlier one. */
struct reused_netns {
	u32 netns_life;
};
DEFINE_SECTION(reused_netns, 11);

INLINE void add_netns_life(struct record *record)
{
	struct netns_life *life = map_find(netns_lives, &record->id.tuple.netns);

	if (life && life->number)
		ADD_SECTION(record, reused_netns)->netns_life = life->number;
}

/* The server's address and the client's on the other side of NAT, each only if it differs. */
struct nat {
	struct address nat_addr;
	u16 nat_port;
};
struct snat {
	struct address snat_addr;
	u16 snat_port;
};
DEFINE_SECTION(nat, 15);
DEFINE_SECTION(snat, 16);
DEFINE_SECTION(peer, 17);

INLINE void add_nat(struct record *record)
{
	struct tuple *own = &record->id.tuple, *other = &record->translated;
	bool client = record->id.outcome.role == ROLE_CLIENT;
	u32 of_l = client ? section_snat : section_nat, of_r = client ? section_nat : section_snat;

	/* The two sections have one layout. */
	if (own->lport != other->lport || !same_address(&own->laddr, &other->laddr))
		*ADD_SECTION_AS(record, nat, of_l) = (struct nat){ other->laddr, other->lport };
	if (own->rport != other->rport || !same_address(&own->raddr, &other->raddr))
		*ADD_SECTION_AS(record, nat, of_r) = (struct nat){ other->raddr, other->rport };
}

INLINE void complete_record(struct record *record)
{
	struct identity *id = &record->id;

	id->outcome.port = id->outcome.role == ROLE_CLIENT ? id->tuple.rport :
			   id->outcome.role == ROLE_SERVER ? id->tuple.lport : 0;
	if (SETTINGS.ancestors)
		add_netns_life(record);
	if (record->translated.lport)
		add_nat(record);
}

/* Whether Python may find another cause than the outcome shows, so that a table must not count by
 * that. It looks at a listener's queue that no hook watches, and for a rule that comes after NAT. */
INLINE bool cause_is_open(const struct outcome *outcome)
{
	u64 explained = EVIDENCE(AT_ONCE) | EVIDENCE(RESET_RECEIVED) | EVIDENCE(ICMP);

	if (outcome->kind != KIND_CONNECT ||
	    !(outcome->evidence & (EVIDENCE(FAILED) | EVIDENCE(RETRIED))))
		return false;
	if (outcome->evidence & EVIDENCE(BY_CONNTRACK))
		return true;
	return !SETTINGS.tcp.function_hooks && !outcome->drop_reason && !(outcome->evidence & explained);
}

/* Past this, Python could not keep up with events that it was spared by counting. */
INLINE bool ring_is_quiet(void)
{
	return bpf_ringbuf_query(MAP(tcp_ring), BPF_RB_AVAIL_DATA) < SETTINGS.ring_bytes / 512;
}

#define JUDGED_IN_A_SECOND 100
/* The second, and in the low half the failures that were sent in it to be judged. */
DEFINE_MAP(judged_failures, ARRAY, 1, u32, u64);

/* Only Python can tell that a failure was a fallback. It takes the rest to be like those it has seen. */
INLINE bool may_be_fallback(const struct outcome *outcome, u64 now)
{
	if (!SETTINGS.tcp.counting || !SETTINGS.tcp.fallbacks ||
	    !(outcome->evidence & EVIDENCE(FAILED)) ||
	    (outcome->kind != KIND_CONNECT && outcome->kind != KIND_REJECT))
		return false;

	u64 *judged = map_single(judged_failures), second = now >> 30;

	if (!judged)
		return false;
	*judged = *judged >> 32 == second ? *judged + 1 : second << 32;
	return (u32)*judged < JUDGED_IN_A_SECOND;
}

INLINE void send_on(struct scratch *scratch)
{
	struct session *state = map_single(session);
	struct record *record = &scratch->record;
	struct identity *id = &record->id;
	struct tally_key *key = &scratch->key;

	if (!tracing_at(state, record->time_ns) || !kind_wanted(id->outcome.kind) ||
	    !record_wanted(record))
		return;

	complete_record(record);
	if (record->peer.netns &&
	    (id->outcome.evidence & ANY_PROBLEM || id->outcome.kind == KIND_STALL))
		*ADD_SECTION(record, peer) = record->peer;
	if (record->length >= ALL_SECTIONS_BYTES) {
		COUNT(lost);
		return;
	}
	if (id->outcome.evidence & EVIDENCE(INCOMPLETE))
		COUNT(lost_evidence);

	bool for_python = cause_is_open(&id->outcome) || may_be_fallback(&id->outcome, record->time_ns);
	bool counted = SETTINGS.tcp.counting && !(for_python && ring_is_quiet());

	if (SETTINGS.tcp.counting ? counted : may_fold(record)) {
		*key = (struct tally_key){ .id = *id, .epoch = state->epoch };
		if (counted) {
			count_record(record, key);
			return;
		}
		if (folded(record, key))
			return;
	}
	submit(record);
}

SUBPROGRAM int send_slot_on(u32 slot)
{
	struct scratch *scratch = map_find(scratches, &slot);

	if (scratch)
		send_on(scratch);
	return 0;
}

/* Without subprograms, a copy of send_on() for each emit() would make a program too long for its
 * jumps. So there the records wait in an outbox, and one loop sends them as the program ends. */
#define OUTBOX_RECORDS 8
DEFINE_MAP(outboxes, PERCPU_ARRAY, SCRATCH_SLOTS * OUTBOX_RECORDS, u32, struct record);

INLINE struct record *outbox_record(const struct scratch *scratch, u32 number)
{
	u32 key = scratch->slot * OUTBOX_RECORDS + number;

	return number < OUTBOX_RECORDS ? map_find(outboxes, &key) : NULL;
}

INLINE void empty_outbox(struct scratch *scratch, u32 most)
{
	if (HAS_SUBPROGRAMS)
		return;
#pragma nounroll
	for (u32 number = 0; number < most && number < scratch->outbox_length; number++) {
		bpf_probe_read_kernel(&scratch->record, sizeof(struct record),
				      outbox_record(scratch, number));
		send_on(scratch);
	}
	if (scratch->outbox_length > most)
		COUNT(lost);
	scratch->outbox_length = 0;
}

/* Reports a record that WITH_RECORD gave. It can be reported again. */
INLINE void emit(struct record *record)
{
	struct scratch *scratch = scratch_of(record);
	u64 length = record->length;

	if (HAS_SUBPROGRAMS) {
		send_slot_on(scratch->slot);
		record->length = length;
		return;
	}

	struct record *copy = outbox_record(scratch, scratch->outbox_length++);

	if (copy)
		bpf_probe_read_kernel(copy, sizeof(*copy), record);
}
