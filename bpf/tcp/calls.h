/* The socket calls. Every kind of hook shares these handlers. */
#pragma once
#include "states.h"

/* A thread is in at most one system call, but tcp_v6_connect calls tcp_v4_connect inside it. */
enum depth { IN_SYSCALL, IN_CONNECT6, IN_CONNECT4 };

struct call_key {
	u32 tid;
	u32 depth;
};

struct call {
	u64 entered_ns;
	struct sock *sk; /* as the application has it, so it may be MPTCP's own */
	const void *address;
};

struct socket_address {
	u16 family;
	u16 port;
	u32 ipv4; /* or IPv6's flow label */
	struct address ipv6;
};

/* LRU, as a kretprobe that finds no free slot never runs. */
DEFINE_MAP(calls, LRU_HASH, 1 << 13, struct call_key, struct call);

INLINE void enter_call(enum depth depth, struct sock *sk, const void *address)
{
	struct call_key key = { bpf_get_current_pid_tgid(), depth };
	struct call call = { bpf_ktime_get_ns(), sk, address };

	if (!map_store(calls, &key, &call, BPF_NOEXIST))
		return;

	/* The thread's last call is still here, so its return went unseen. */
	struct call *last = map_find(calls, &key);

	if (last && last->sk && as_tcp(last->sk) && in_wanted_netns(last->sk))
		COUNT(gaps);
	map_store(calls, &key, &call, BPF_ANY);
}

INLINE bool leave_call(enum depth depth, struct call *call)
{
	struct call_key key = { bpf_get_current_pid_tgid(), depth };
	struct call *entry = map_find(calls, &key);

	if (!entry)
		return false;
	*call = *entry;
	map_delete(calls, &key);
	return true;
}

/* Gives the TCP socket of the system call that now returns, or NULL. */
INLINE struct sock *leave_socket_call(struct call *call)
{
	return leave_call(IN_SYSCALL, call) && call->sk ? as_tcp(call->sk) : NULL;
}

INLINE void on_call_entry(int fd, const void *address)
{
	struct socket *socket = socket_of_fd(fd);

	enter_call(IN_SYSCALL, READ(socket->sk), address);
}

/* These say "not yet" or "already", and are the outcome of nothing. */
INLINE bool is_failure(int result)
{
	return result < 0 && result > -ERESTARTSYS && result != -EINTR && result != -EINPROGRESS &&
	       result != -EALREADY && result != -EISCONN;
}

OUT_OF_LINE void read_socket_address(struct address *address, u16 *port, const void *from,
				     bool user)
{
	struct socket_address given = {};

	/* An IPv4 address is shorter, and may end where its page does. */
	if (user && bpf_probe_read_user(&given, sizeof(given), from))
		bpf_probe_read_user(&given, __builtin_offsetof(struct socket_address, ipv6), from);
	if (!user)
		bpf_probe_read_kernel(&given, sizeof(given), from);

	*port = given.family == AF_INET || given.family == AF_INET6 ? __builtin_bswap16(given.port) : 0;
	*address = given.family == AF_INET  ? ipv4_address(given.ipv4) :
		   given.family == AF_INET6 ? given.ipv6 : unknown_address();
}

INLINE void describe_call(struct record *record, struct sock *sk, enum kind kind, int result)
{
	struct identity *id = &record->id;

	ZERO(*record);
	record->time_ns = bpf_ktime_get_ns();
	task_owner(&id->owner, running_task());
	read_place(&id->place, sk);
	id->verdict.kind = kind;
	id->verdict.role = kind == KIND_CONNECT ? ROLE_CLIENT : ROLE_SERVER;
	id->verdict.signs = SIGN_FAILED | SIGN_AT_ONCE;
	id->verdict.error = -result;
}

INLINE void on_socket_entry(void)
{
	enter_call(IN_SYSCALL, NULL, NULL);
}

INLINE void on_socket_return(int fd)
{
	struct call call;
	struct sock *sk = leave_call(IN_SYSCALL, &call) && fd >= 0 ? tcp_sock_of_fd(fd) : NULL;

	if (sk && in_wanted_netns(sk))
		begin_setup(sk, call.entered_ns);
}

INLINE void on_bind_return(int result)
{
	struct call call;
	struct sock *sk = leave_socket_call(&call);
	struct record record;

	if (!sk)
		return;

	struct setup *setup = find_setup(sk);
	struct place *place = &record.id.place;

	if (setup)
		setup->bind_ns += bpf_ktime_get_ns() - call.entered_ns;
	describe_call(&record, sk, KIND_LISTEN, result);
	if (!result) {
		note_binder(&record.id, sk);
		return;
	}
	record.conn = next_conn_number();
	read_socket_address(&place->laddr, &place->lport, call.address, true);
	record.id.verdict.signs |= SIGN_IN_BIND | (place->lport ? 0 : SIGN_NO_PORT);
	find_binder(&record.facts.conflict, place, sk);

	u32 range = local_port_range(net_of(sk));

	record.facts.conflict.lowest_port = range;
	record.facts.conflict.highest_port = range >> 16;
	emit(&record);
}

/* Finishes what the state changes inside the call began. Gives whether there were any. */
INLINE bool finish_call(const struct call *call, struct sock *sk, int result)
{
	struct conn *conn = find_conn(sk);

	if (!conn || conn->began_ns < call->entered_ns)
		return false;
	release(conn, sk, bpf_ktime_get_ns(), result < 0 ? -result : 0);
	return true;
}

INLINE void on_listen_return(int result)
{
	struct call call;
	struct sock *sk = leave_socket_call(&call);
	struct record record;

	if (!sk || finish_call(&call, sk, result) || !result)
		return;
	describe_call(&record, sk, KIND_LISTEN, result);
	record.conn = next_conn_number();
	emit(&record);
}

INLINE void on_connect_entry(int fd, const void *address)
{
	struct socket *socket = socket_of_fd(fd);
	/* Calling connect again only asks how the attempt went. */
	struct sock *sk = (int)READ(socket->state) == SS_UNCONNECTED ? READ(socket->sk) : NULL;
	struct setup *setup = find_setup(sk);

	enter_call(IN_SYSCALL, sk, address);
	if (setup) {
		struct file *file = READ(socket->file);

		setup->connect_entered_ns = bpf_ktime_get_ns();
		setup->caller_waits = !(READ(file->f_flags) & O_NONBLOCK);
	}
}

/* The innermost call that fails reports it, and leaves an entry that the outer ones find. */
INLINE void on_connect_return(enum depth depth, int result)
{
	struct call call;
	struct sock *sk = leave_call(depth, &call) && call.sk ? as_tcp(call.sk) : NULL;
	struct record record;

	if (!sk || (depth != IN_SYSCALL && !result))
		return;

	struct setup *setup = depth == IN_SYSCALL ? find_setup(sk) : NULL;

	if (setup)
		setup->caller_waits = false;
	if (finish_call(&call, sk, result) || !is_failure(result) || !in_wanted_netns(sk))
		return;

	/* An attempt that a full map could not follow has sent a SYN, or a socket is in use. */
	if (READ(sk->sk_err) || state_of(sk) != TCP_CLOSE || has_flag(sk, SOCK_DONE))
		return;

	struct place *place = &record.id.place;

	describe_call(&record, sk, KIND_CONNECT, result);
	read_socket_address(&place->raddr, &place->rport, call.address, depth == IN_SYSCALL);
	place->lport = READ(sk->__sk_common.skc_num);
	if (!place->lport)
		place->laddr = unknown_address();

	struct conn *conn = new_conn(sk, ROLE_CLIENT, record.time_ns);

	if (!conn)
		return;
	record.conn = conn->number;
	finish_setup(&record, sk, 0);
	emit(&record);
}

/* Runs in the task that takes the connection. It may have been reset while it waited. */
INLINE void on_accepted(struct sock *sk)
{
	struct conn *conn = sk ? find_own_conn(sk, state_of(sk)) ?: adopt(sk, TCP_ESTABLISHED) : NULL;
	u64 now = bpf_ktime_get_ns();
	struct record record;

	if (!conn || !claim_accept(conn))
		return;
	conn->role = ROLE_SERVER;
	place_conn(&record, conn, sk);
	task_owner(&conn->owner, running_task());
	if (!conn->opened) { /* Fast Open hands it over before the handshake ends */
		conn->opened = true;
		conn->opened_ns = now;
	}
	start_record(&record, conn, KIND_ACCEPT, now);
	record.elapsed_ns = since(conn->began_ns, now);
	emit(&record);
}

INLINE void on_accept_return(int result)
{
	struct call call;
	struct record record;

	if (!leave_call(IN_SYSCALL, &call) || !is_failure(result) || result == -EAGAIN)
		return;

	/* A listener that is shut down to wake its threads has not failed. */
	struct sock *sk = call.sk ? as_tcp(call.sk) : NULL;
	struct conn *listener = sk && state_of(sk) == TCP_LISTEN ? find_listener_conn(sk) : NULL;

	if (!listener)
		return;
	describe_call(&record, sk, KIND_ACCEPT, result);
	record.conn = listener->number;
	emit(&record);
}

INLINE void on_accept_syscall_return(int result)
{
	if (result >= 0)
		on_accepted(tcp_sock_of_fd(result));
	on_accept_return(result);
}
