/* The records that wait for a later hook to finish them, at the latest as their socket is freed. */
#pragma once
#include "conns.h"

DEFINE_MAP(held, HASH, 1 << 12, struct sock *, struct record);

/* Keeps a record until release() finishes it. Gives false if there is no room. */
INLINE bool hold(struct record *record, struct conn *conn, struct sock *sk)
{
	conn->holding = !map_store(held, &sk, record, BPF_ANY);
	if (!conn->holding)
		COUNT_FULL(CALLS);
	return conn->holding;
}

/* LISTEN is set before the port is claimed, so only now is the outcome known. */
INLINE void finish_listen(struct record *record, struct conn *conn, struct sock *sk)
{
	bool was_unbound = !conn->tuple.lport;

	/* The kernel sets this flag as it hashes a listener. */
	conn->opened = has_flag(sk, KERNEL_ENUM(sock_flags, SOCK_RCU_FREE));
	if (!conn->opened) {
		record->id.outcome.evidence |=
			EVIDENCE(FAILED) | EVIDENCE(AT_ONCE) | EVIDENCE(PORT_SOUGHT);
		record->length = 0; /* it has no backlog */
		if (was_unbound)
			record->id.outcome.evidence |= EVIDENCE(NO_PORT);
	} else if (was_unbound) {
		read_tuple(&conn->tuple, sk);
		record->id.tuple = conn->tuple;
		register_listener(sk, conn->inode, record);
	}
	emit(record);
	if (conn->opened)
		emit_state(record, conn, TCP_CLOSE, TCP_LISTEN, record->time_ns, 0);
}

SUBPROGRAM int release_held(u32 slot, u64 sk_address, u64 returned_ns, int error)
{
	struct scratch *scratch = map_find(scratches, &slot);
	struct sock *sk = (struct sock *)sk_address;
	struct conn *conn = find_conn(sk);
	struct record *entry = map_find(held, &sk);

	if (is_null(scratch) || is_null(conn) || !entry || !conn || !scratch)
		return 0;

	struct record *record = &scratch->record;
	struct outcome *outcome = &record->id.outcome;

	copy_record(record, entry);
	if (map_delete(held, &sk)) /* a program on another CPU was quicker */
		return 0;
	conn->holding = false;
	add_far_side(record, conn);
	if (outcome->kind == KIND_LISTEN) {
		outcome->error = error;
		finish_listen(record, conn, sk);
	} else {
		if (outcome->evidence & EVIDENCE(AT_ONCE))
			outcome->error = error;
		finish_setup(record, sk, outcome->evidence & EVIDENCE(AT_ONCE) ? 0 : returned_ns);
		emit(record);
	}
	return 0;
}

/* Reports the held record, once, whichever hook comes first. `returned_ns` and `error` are those of
 * the call, or 0 if this is not its return. */
INLINE void release(struct record *record, struct conn *conn, struct sock *sk, u64 returned_ns,
		    int error)
{
	if (conn->holding)
		release_held(slot_of(record), (u64)sk, returned_ns, error);
}

/* For the listens that no hook came to finish. Python asks for all that is held when it stops. */
INLINE void on_release_request(struct record *record, struct sock *sk, bool stopping)
{
	struct conn *conn = find_conn(sk);

	if (conn && (stopping || (state_of(sk) == TCP_LISTEN && READ(sk->__sk_common.skc_node.pprev))))
		release(record, conn, sk, 0, 0);
}

INLINE void on_destroy(struct sock *sk)
{
	struct conn *conn = find_conn(sk);

	if (conn && conn->holding)
		WITH_RECORD(release(record, conn, sk, 0, 0));
	if (conn)
		forget_conn(conn, sk);
	forget_refusal(sk);
	forget_setup(sk);
}

ON_REQUEST(release, WITH_RECORD(on_release_request(record, PTR(0), ARG(1))))
