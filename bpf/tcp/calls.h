/* The socket calls. Every kind of hook shares these handlers. */
#pragma once
#include "states.h"

DEFINE_EVIDENCE(IN_BIND, 4); /* the call that failed was bind, not listen */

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

/* For the socket of a thread's last call, if that is still noted as the next begins. */
INLINE void count_unseen_return(struct sock *sk)
{
	if (sk && as_tcp(sk) && in_wanted_netns(sk))
		COUNT(gaps);
}

INLINE void enter_call(enum depth depth, struct sock *sk, const void *address)
{
	struct call_key key = { bpf_get_current_pid_tgid(), depth };
	struct call call = { bpf_ktime_get_ns(), sk, address };

	if (!map_store(calls, &key, &call, BPF_NOEXIST))
		return;

	struct call *last = map_find(calls, &key);

	if (last)
		count_unseen_return(last->sk);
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

/* An interrupted call, and a connect that is under way or already made, have not failed. */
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
		bpf_probe_read_user(&given, OFFSET(struct socket_address, ipv6), from);
	if (!user)
		bpf_probe_read_kernel(&given, sizeof(given), from);

	*port = given.family == AF_INET || given.family == AF_INET6 ? __builtin_bswap16(given.port) : 0;
	*address = given.family == AF_INET  ? ipv4_address(given.ipv4) :
		   given.family == AF_INET6 ? given.ipv6 : unknown_address();
}

INLINE void describe_call(struct record *record, struct sock *sk, enum kind kind, int result)
{
	struct identity *id = &record->id;

	clear_record(record, bpf_ktime_get_ns());
	running_owner(&id->owner);
	read_tuple(&id->tuple, sk);
	id->outcome.kind = kind;
	id->outcome.role = kind == KIND_CONNECT ? ROLE_CLIENT : ROLE_SERVER;
	id->outcome.evidence = EVIDENCE(FAILED) | EVIDENCE(AT_ONCE);
	id->outcome.error = -result;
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

INLINE bool is_ipv6_loopback(const struct address *address)
{
	const u32 *words = address->words;

	return !(words[0] | words[1] | words[2]) && words[3] == __builtin_bswap32(1);
}

INLINE void on_bind_return(struct record *record, int result)
{
	struct call call;
	struct sock *sk = leave_socket_call(&call);

	if (!sk)
		return;

	struct setup *setup = find_setup(sk);
	struct tuple *tuple = &record->id.tuple;

	if (setup)
		setup->bind_ns += bpf_ktime_get_ns() - call.entered_ns;
	describe_call(record, sk, KIND_LISTEN, result);
	if (!result) {
		note_binder(&record->id, sk);
		return;
	}
	record->conn = next_conn_number();
	read_socket_address(&tuple->laddr, &tuple->lport, call.address, true);
	record->id.outcome.evidence |= EVIDENCE(IN_BIND) | (tuple->lport ? 0 : EVIDENCE(NO_PORT));
	if (!tuple->lport && is_ipv6_loopback(&tuple->laddr)) /* Go asks so whether the host has IPv6 */
		record->id.outcome.evidence |= EVIDENCE(PROBE);
	add_port_holder(record, sk);
	add_port_range(record, sk);
	emit(record);
}

/* Finishes what the state changes inside the call began. Gives whether there were any. */
INLINE bool finish_call(struct record *record, const struct call *call, struct sock *sk,
			int result)
{
	struct conn *conn = find_conn(sk);

	if (!conn || (conn->began_ns < call->entered_ns && conn->changed_ns < call->entered_ns))
		return false;
	if (conn->holding)
		release(record, conn, sk, bpf_ktime_get_ns(), result < 0 ? -result : 0);
	return true;
}

INLINE void on_listen_return(struct record *record, int result)
{
	struct call call;
	struct sock *sk = leave_socket_call(&call);

	if (!sk || finish_call(record, &call, sk, result) || !result)
		return;
	describe_call(record, sk, KIND_LISTEN, result);
	record->conn = next_conn_number();
	emit(record);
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
INLINE void on_connect_return(struct record *record, enum depth depth, int result)
{
	struct call call;
	/* Only phases keep a connect that has worked waiting for its return. */
	bool matters = result || (depth == IN_SYSCALL && SETTINGS.tcp.phases);
	struct sock *sk = leave_call(depth, &call) && matters && call.sk ? as_tcp(call.sk) : NULL;

	if (!sk)
		return;

	struct setup *setup = depth == IN_SYSCALL ? find_setup(sk) : NULL;

	if (setup)
		setup->caller_waits = false;
	if (finish_call(record, &call, sk, result) || !is_failure(result) || !in_wanted_netns(sk))
		return;

	/* The socket is still in use, or the call made an attempt for which there was no room. */
	if (state_of(sk) != TCP_CLOSE || last_refused_ns(sk, false) >= call.entered_ns)
		return;

	struct tuple *tuple = &record->id.tuple;

	describe_call(record, sk, KIND_CONNECT, result);
	read_socket_address(&tuple->raddr, &tuple->rport, call.address, depth == IN_SYSCALL);
	tuple->lport = READ(sk->__sk_common.skc_num);
	if (!tuple->lport)
		tuple->laddr = unknown_address();
	if (!owner_wanted(&record->id.owner, tuple->netns) || !tuple_wanted(tuple))
		return;

	struct conn *conn = find_conn(sk);

	if (conn)
		delete_conn(conn, sk); /* its last attempt's */
	conn = new_conn(sk, ROLE_CLIENT, false, record->time_ns);
	if (!conn)
		return;
	record->conn = conn->number;
	scratch_of(record)->tuple = *tuple;
	note_ending(record, record->id.owner.pid, CONNECT_FAILED, record->conn, call.entered_ns,
		    record->time_ns);
	finish_setup(record, sk, 0);
	emit(record);
}

/* Runs in the task that takes the connection. It may have been reset while it waited. */
INLINE void on_accepted(struct record *record, struct sock *sk)
{
	if (!sk)
		return;

	struct conn *conn = find_own_conn(sk, state_of(sk)) ?: adopt_socket(sk, TCP_ESTABLISHED, true);
	u64 now = bpf_ktime_get_ns();

	if (!conn)
		introduce_acceptor(flow_of_socket(sk, ROLE_SERVER));
	if (!conn || !claim_accept(conn))
		return;
	conn->role = ROLE_SERVER;
	complete_tuple(record, conn, sk);

	/* Without its entry it could be taken for the listener's, so that must be hidden too. */
	bool listener_hidden = owner_hides(&conn->owner, conn->tuple.netns);
	u32 listener_pid = conn->owner.pid;

	running_owner(&conn->owner);
	if (conn->peer.netns && conn->owner.pid != listener_pid)
		introduce_acceptor(conn->flow);
	if (listener_hidden && owner_hides(&conn->owner, conn->tuple.netns)) {
		delete_conn(conn, sk);
		return;
	}
	if (!conn->opened) { /* Fast Open hands it over before the handshake ends */
		conn->opened = true;
		conn->opened_ns = now;
	}
	learn_flow(conn, sk);
	report_accept(record, conn, sk, now, since(conn->began_ns, now));
}

/* By thread, the socket on which it is in accept, or NULL. Few threads accept, and they do so again
 * and again, so an entry stays: to add and delete one costs far more than to find it. */
DEFINE_MAP(acceptors, LRU_HASH, 1 << 13, u32, struct sock *);

INLINE void on_accept_entry(int fd)
{
	u32 tid = bpf_get_current_pid_tgid();
	struct sock **accepting = map_find_or_make(acceptors, &tid);
	struct socket *socket = socket_of_fd(fd);

	if (!accepting)
		return;
	count_unseen_return(*accepting);
	*accepting = READ(socket->sk);
}

INLINE void on_accept_return(struct record *record, int result)
{
	u32 tid = bpf_get_current_pid_tgid();
	struct sock **accepting = map_find(acceptors, &tid);
	struct sock *given = accepting ? *accepting : NULL;

	if (accepting)
		*accepting = NULL;
	if (!given || !is_failure(result) || result == -EAGAIN)
		return;

	/* A listener that is shut down to wake its threads has not failed. */
	struct sock *sk = as_tcp(given);
	struct conn *listener = sk && state_of(sk) == TCP_LISTEN ? find_listener_conn(sk) : NULL;

	if (!listener)
		return;
	describe_call(record, sk, KIND_ACCEPT, result);
	record->conn = listener->number;
	emit(record);
}

INLINE void on_accept_syscall_return(struct record *record, int result)
{
	if (result >= 0)
		on_accepted(record, tcp_sock_of_fd(result));
	on_accept_return(record, result);
}

/* The tracer makes each call once with a marked argument, to see that the hook really runs. */
#define ON_CALL_ENTRY(function, marked, on_entry) \
	ON_ENTRY(function, (s32)ARG(marked) == SETTINGS.tcp.canary ? answer(CALLER) : on_entry)

/* These functions take the arguments of their system calls. */
#define ON_CALL(name, arguments, marked, on_entry, on_return) \
	ON_SYSCALL(name, on_entry, on_return)                 \
	ON_CALL_ENTRY(__sys_##name, marked, on_entry)         \
	ON_RETURN(__sys_##name, arguments, on_return)

ON_CALL(socket, 3, 2, on_socket_entry(), on_socket_return(RESULT))
ON_CALL(bind, 3, 0, on_call_entry(ARG(0), PTR(1)), WITH_RECORD(on_bind_return(record, RESULT)))
ON_CALL(listen, 2, 0, on_call_entry(ARG(0), NULL), WITH_RECORD(on_listen_return(record, RESULT)))
ON_CALL(connect, 3, 0, on_connect_entry(ARG(0), PTR(1)),
	WITH_RECORD(on_connect_return(record, IN_SYSCALL, RESULT)))

ON_SYSCALL(accept, on_accept_entry(ARG(0)), WITH_RECORD(on_accept_syscall_return(record, RESULT)))
ON_SYSCALL(accept4, on_accept_entry(ARG(0)), WITH_RECORD(on_accept_syscall_return(record, RESULT)))
ON_CALL_ENTRY(__sys_accept4, 0, on_accept_entry(ARG(0)))
ON_RETURN(__sys_accept4, 4, WITH_RECORD(on_accept_return(record, RESULT)))
/* It runs after the caller wakes, so it sees io_uring and callers that were already waiting. */
ON_ENTRY(security_sock_graft, WITH_RECORD(on_accepted(record, as_tcp(PTR(0)))))

/* For connects that are made without the system call: io_uring, Fast Open and the kernel's own. */
ON_ENTRY(tcp_v4_connect, enter_call(IN_CONNECT4, PTR(0), PTR(1)))
ON_RETURN(tcp_v4_connect, 3, WITH_RECORD(on_connect_return(record, IN_CONNECT4, RESULT)))
ON_ENTRY(tcp_v6_connect, enter_call(IN_CONNECT6, PTR(0), PTR(1)))
ON_RETURN(tcp_v6_connect, 3, WITH_RECORD(on_connect_return(record, IN_CONNECT6, RESULT)))
