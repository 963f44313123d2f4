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

INLINE u16 remote_port(struct sock *sk)
{
	return __builtin_bswap16(READ(sk->__sk_common.skc_dport));
}

/* Also for a request or a TIME_WAIT socket. */
INLINE void read_common_tuple(struct tuple *tuple, struct sock *sk)
{
	if (READ(sk->__sk_common.skc_family) == AF_INET6 &&
	    FIELD_EXISTS(sk->__sk_common.skc_v6_daddr)) {
		READ_INTO(tuple->laddr, sk->__sk_common.skc_v6_rcv_saddr);
		READ_INTO(tuple->raddr, sk->__sk_common.skc_v6_daddr);
	} else {
		tuple->laddr = ipv4_address(READ(sk->__sk_common.skc_rcv_saddr));
		tuple->raddr = ipv4_address(READ(sk->__sk_common.skc_daddr));
	}
	tuple->netns = netns_of(sk);
	tuple->rport = remote_port(sk);
	if (!tuple->rport)
		tuple->raddr = unknown_address();
}

INLINE void read_tuple(struct tuple *tuple, struct sock *sk)
{
	read_common_tuple(tuple, sk);
	tuple->lport = local_port(sk);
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

INLINE bool accept_queue_full(struct sock *listener)
{
	return READ(listener->sk_ack_backlog) > READ(listener->sk_max_ack_backlog);
}
