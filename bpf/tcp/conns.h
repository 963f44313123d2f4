/* What is remembered of each socket, and the records that start from it. */
#pragma once
#include "hindrances.h"
#include "listeners.h"
#include "nat.h"
#include "output.h"
#include "phases.h"
#include "waiting.h"

DEFINE_EVIDENCE(PORT_SOUGHT, 5); /* it got as far as claiming a port */
DEFINE_EVIDENCE(NO_PORT, 6);     /* it left the choice of port to the kernel, and got none */

enum closer { CLOSER_NONE, CLOSER_LOCAL, CLOSER_REMOTE };
enum waiter { WAITER_UNKNOWN, WAITER_NOBODY, WAITER_SOMEBODY };

/* One end of a connection, or a listener. Flags are whole bytes, as an accept and a packet can
 * write to one entry at the same time. */
struct conn {
	struct owner owner;
	struct tuple tuple;
	struct tuple translated; /* the tuple on the other side of NAT */
	struct attempt attempt;
	struct peer peer;
	struct stall stall;
	u64 number;
	u64 flow;
	u64 began_ns;   /* 0 for a socket older than the tracer, as are the next two */
	u64 opened_ns;
	u64 changed_ns;
	u64 accepts;    /* whoever raises it from 0 reports the accept */
	u32 inode;
	u32 data_segments_at_close;
	u32 opened_jiffies; /* far cheaper to read than the clock; 0 if it is not known */
	u32 fin_jiffies;    /* when a client left ESTABLISHED, if that was seen */
	u16 old_port;   /* what a client's last connection left in inet_sport */
	u8 closer;      /* the end that sent the first FIN */
	u8 role;
	u8 state;       /* after the last change that was seen, or 0 */
	bool listener;
	bool opened;
	bool has_tuple; /* both ports are known, and the first state change has been reported */
	bool holding;   /* it may have an entry in `held` */
	bool reset_received;
	bool had_owner;
	bool has_translation;
	bool ended;      /* its close has been reported, though the kernel may still have the socket */
	bool wrote_last; /* as at the first FIN: see answers.h */
	u8 waiter;       /* for its first answer */
	u8 retries;     /* of a server's SYN-ACK */
};

/* Kprobes and raw tracepoints have no socket storage, so the key is the socket's address. */
DEFINE_MAP(conns, HASH, 1 << 18, struct sock *, struct conn);

INLINE struct conn *find_conn(struct sock *sk)
{
	return map_find(conns, &sk);
}

INLINE void set_translation(struct conn *conn, const struct tuple *translated)
{
	conn->translated = *translated;
	asm volatile("" ::: "memory"); /* the other end's CPU may be reading the entry */
	conn->has_translation = true;
}

SUBPROGRAM int learn_translation_at(u64 sk_address)
{
	struct sock *sk = (struct sock *)sk_address;
	struct conn *conn = find_conn(sk);
	struct tuple translated;

	if (!conn)
		return 0;

	u32 isn = conn->role == ROLE_CLIENT ? own_isn(sk, ROLE_CLIENT) : peer_isn(sk);

	if (find_translation(&translated, &conn->tuple, conn->role, isn))
		set_translation(conn, &translated);
	return 0;
}

/* Asks what conntrack has made of the request of an end that has its tuple. */
INLINE void learn_translation(struct sock *sk)
{
	if (SETTINGS.tcp.function_hooks && any_translations())
		learn_translation_at(AS_NUMBER(sk));
}

/* For a socket that has no entry. NULL if there is no room. */
INLINE struct conn *new_conn(struct sock *sk, enum role role, bool listener, u64 now)
{
	struct census *census = map_single(conn_census);
	void *zeroes = map_single(blank);

	if (!census || !zeroes)
		return NULL;
	if (has_room(census, listener) && !map_store(conns, &sk, zeroes, BPF_NOEXIST))
		add_atomically(entries_of(census, listener), 1);

	struct conn *conn = find_conn(sk);

	if (!conn) {
		refuse(census, sk, listener);
		return NULL;
	}
	forget_refusal(sk);
	conn->listener = listener;
	conn->number = next_conn_number();
	conn->role = role;
	conn->began_ns = conn->changed_ns = now;
	return conn;
}

OUT_OF_LINE void delete_conn(struct conn *conn, struct sock *sk)
{
	struct census *census = map_single(conn_census);
	bool listener = conn->listener;

	end_attempt(&conn->attempt);
	if (!map_delete(conns, &sk) && census)
		add_atomically(entries_of(census, listener), -1);
}

INLINE void add_far_side(struct record *record, const struct conn *conn)
{
	record->peer = conn->peer;
	if (conn->has_translation)
		record->translated = conn->translated;
	else
		record->translated.lport = record->translated.rport = 0;
}

INLINE void start_record(struct record *record, const struct conn *conn, enum kind kind, u64 now)
{
	clear_record(record, now);
	add_far_side(record, conn);
	record->conn = conn->number;
	record->flow = conn->flow;
	record->id.owner = conn->owner;
	record->id.tuple = conn->tuple;
	record->id.outcome.kind = kind;
	record->id.outcome.role = conn->role;
}

INLINE u64 since(u64 then_ns, u64 now)
{
	return then_ns ? now - then_ns : 0;
}

INLINE void emit_state(struct record *record, const struct conn *conn, int old, int new, u64 now,
		       u64 elapsed_ns)
{
	if (!kind_wanted(KIND_STATE))
		return;
	start_record(record, conn, KIND_STATE, now);
	record->id.outcome.old_state = old;
	record->id.outcome.new_state = new;
	record->elapsed_ns = elapsed_ns;
	emit(record);
}

/* SYN_SENT and SYN_RECV are set before the ports are, so those are read at the next sight of the
 * socket. Gives whether that is now. */
INLINE bool learn_tuple(struct conn *conn, struct sock *sk)
{
	if (conn->has_tuple)
		return false;
	read_ends(&conn->tuple, sk);
	if (!conn->tuple.netns)
		conn->tuple.netns = netns_of(sk);
	if (conn->old_port && conn->tuple.lport == conn->old_port && !READ(TCP_SOCK(sk)->segs_out))
		conn->tuple.lport = 0;
	conn->has_tuple = true;
	return true;
}

/* For an end whose opening was not seen. */
INLINE void learn_flow(struct conn *conn, struct sock *sk)
{
	if (conn->opened && !conn->flow)
		conn->flow = flow_of_socket(sk, conn->role);
}

/* It has waited for the ports, and has its own time. */
INLINE void emit_first_state(struct record *record, const struct conn *conn)
{
	bool client = conn->role == ROLE_CLIENT;

	emit_state(record, conn, client ? TCP_CLOSE : TCP_LISTEN,
		   client ? TCP_SYN_SENT : TCP_SYN_RECV, conn->began_ns, 0);
}

INLINE void complete_tuple(struct record *record, struct conn *conn, struct sock *sk)
{
	if (learn_tuple(conn, sk))
		emit_first_state(record, conn);
}

/* A kernel can skip a program without counting it. That shows at the next sight of the socket. */
INLINE bool count_gap(const struct conn *conn, int state)
{
	bool gap = conn->state && conn->state != state;

	/* Every listener has an entry, but one that the filters hide has no events to miss. */
	if (gap && (conn->state != TCP_LISTEN || netns_wanted(conn->tuple.netns)))
		COUNT(gaps);
	return gap;
}

INLINE void forget_conn(struct conn *conn, struct sock *sk)
{
	count_gap(conn, TCP_CLOSE);
	delete_conn(conn, sk);
}

INLINE bool has_other_ports(const struct conn *conn, struct sock *sk)
{
	return conn->has_tuple && !conn->listener &&
	       (conn->tuple.lport != local_port(sk) ||
		conn->tuple.rport != __builtin_bswap16(READ(sk->__sk_common.skc_dport)));
}

/* A socket whose end and whose successor's birth were both skipped leaves its entry to that
 * successor, which is in `state`. The entry is then closed, or in another state with other ports. */
INLINE struct conn *find_own_conn(struct sock *sk, int state)
{
	struct conn *conn = find_conn(sk);

	if (!conn || conn->state == state || state == TCP_CLOSE)
		return conn;
	if (conn->state != TCP_CLOSE && !has_other_ports(conn, sk))
		return conn;
	COUNT(gaps);
	delete_conn(conn, sk);
	return NULL;
}
