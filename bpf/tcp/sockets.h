/* Reading a socket. */
#pragma once
#include "records.h"

INLINE struct net *net_of(struct sock *sk)
{
	return READ(sk->__sk_common.skc_net.net);
}

INLINE u32 netns_of(struct sock *sk)
{
	return netns_number(net_of(sk));
}

INLINE bool in_wanted_netns(struct sock *sk)
{
	return !filtering(FILTER_NETNS) || netns_wanted(netns_of(sk));
}

INLINE u8 state_of(struct sock *sk)
{
	return READ(sk->__sk_common.skc_state);
}

INLINE bool has_flag(struct sock *sk, int flag)
{
	return READ(sk->__sk_common.skc_flags) >> flag & 1;
}

INLINE bool fin_queued(int state)
{
	return state == TCP_FIN_WAIT1 || state == TCP_FIN_WAIT2 || state == TCP_CLOSING ||
	       state == TCP_LAST_ACK;
}

/* For a time that the kernel keeps in jiffies. */
INLINE u64 ns_since(u32 jiffies_then)
{
	return jiffies_to_ns((u32)bpf_jiffies64() - jiffies_then);
}

/* The bit-field follows skc_state; reading its byte works with either engine. */
INLINE bool is_v6_only(struct sock *sk)
{
	const volatile u8 *state = (const volatile u8 *)&sk->__sk_common.skc_state;

	return READ(state[1]) >> 5 & 1;
}

/* skc_num is zeroed before the change to CLOSE; inet_sport is not. */
INLINE u16 local_port(struct sock *sk)
{
	return __builtin_bswap16(READ(((struct inet_sock *)sk)->inet_sport));
}

/* The start of struct sock_common, which is the same in every kernel. One read is far cheaper than
 * one for each field. */
struct socket_head {
	u32 daddr, saddr, hash;
	u16 dport, num, family;
};

INLINE bool hidden_by_ports(struct sock *sk)
{
	struct {
		u16 dport, num;
	} ports;

	if (!(SETTINGS.filters & PORT_FILTERS))
		return false;
	READ_INTO(ports, ((struct socket_head *)sk)->dport);

	u16 lport = ports.num ?: local_port(sk), rport = __builtin_bswap16(ports.dport);

	return !ports_wanted(lport, rport, lport, rport);
}

/* All but the namespace, also for a request or a TIME_WAIT socket. */
INLINE void read_common_ends(struct tuple *tuple, struct sock *sk)
{
	struct socket_head head;

	READ_INTO(head, *sk);
	tuple->laddr = ipv4_address(head.saddr);
	tuple->raddr = ipv4_address(head.daddr);
	tuple->lport = head.num;
	tuple->rport = __builtin_bswap16(head.dport);
	if (head.family == AF_INET6 && FIELD_EXISTS(sk->__sk_common.skc_v6_daddr)) {
		READ_INTO(tuple->laddr, sk->__sk_common.skc_v6_rcv_saddr);
		READ_INTO(tuple->raddr, sk->__sk_common.skc_v6_daddr);
	}
	if (!tuple->rport)
		tuple->raddr = unknown_address();
}

INLINE void read_ends(struct tuple *tuple, struct sock *sk)
{
	read_common_ends(tuple, sk);
	if (!tuple->lport)
		tuple->lport = local_port(sk);
}

INLINE void read_tuple(struct tuple *tuple, struct sock *sk)
{
	read_ends(tuple, sk);
	tuple->netns = netns_of(sk);
}

/* 0 for a socket that no one has accepted, or that its owner has closed. */
INLINE u32 inode_of(struct sock *sk)
{
	struct socket_alloc *socket = (void *)READ(sk->sk_socket);

	return socket ? READ(socket->vfs_inode.i_ino) : 0;
}

/* The socket if it is TCP, the first subflow if it is MPTCP, and otherwise NULL. */
INLINE struct sock *as_tcp(struct sock *sk)
{
	u16 family = READ(sk->__sk_common.skc_family), protocol = READ(sk->sk_protocol);

	if ((family != AF_INET && family != AF_INET6) || READ(sk->sk_type) != SOCK_STREAM)
		return NULL;
	if (protocol == IPPROTO_MPTCP)
		return first_subflow(sk);
	return protocol == IPPROTO_TCP ? sk : NULL;
}

INLINE struct socket *socket_of_fd(int fd)
{
	struct file *file = file_of_fd(fd);
	struct inode *inode = READ(file->f_inode);

	return (READ(inode->i_mode) & S_IFMT) == S_IFSOCK ? READ(file->private_data) : NULL;
}

INLINE struct sock *tcp_sock_of_fd(int fd)
{
	struct socket *socket = socket_of_fd(fd);

	return socket ? as_tcp(READ(socket->sk)) : NULL;
}

/* At the change from LISTEN to SYN_RECV, a child is still a byte-for-byte copy of its listener,
 * so an empty list in it points into the listener. That tells SO_REUSEPORT listeners apart. */
INLINE struct sock *listener_of_clone(struct sock *child)
{
	struct list_head *list = &TCP_SOCK(child)->tsorted_sent_queue;
	struct sock *listener = (void *)READ(list->next) - ((void *)list - (void *)child);

	return listener != child && state_of(listener) == TCP_LISTEN ? listener : NULL;
}

/* A child inherits its listener's backlog; a client has none. */
INLINE enum role role_of(struct sock *sk)
{
	return READ(sk->sk_max_ack_backlog) ? ROLE_SERVER : ROLE_CLIENT;
}

/* Whether a thread sleeps on it, in a read or a poll, or it is in an epoll set. */
INLINE bool is_waited_on(struct sock *sk)
{
	struct list_head *waiters = &READ(sk->sk_socket)->wq.wait.head;

	return READ(waiters->next) != waiters;
}

INLINE bool accept_queue_full(struct sock *listener)
{
	return READ(listener->sk_ack_backlog) > READ(listener->sk_max_ack_backlog);
}
