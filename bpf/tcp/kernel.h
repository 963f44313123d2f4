/* The kernel's socket and packet fields that the TCP programs read. */
#pragma once
#include "../kernel.h"

#ifdef ENGINE_BCC

#include <linux/errqueue.h>
#include <linux/tcp.h>
#include <net/dst.h>
#include <net/inet_hashtables.h>
#include <net/sock.h>

#else

enum tcp_state {
	TCP_ESTABLISHED = 1,
	TCP_SYN_SENT,
	TCP_SYN_RECV,
	TCP_FIN_WAIT1,
	TCP_FIN_WAIT2,
	TCP_TIME_WAIT,
	TCP_CLOSE,
	TCP_CLOSE_WAIT,
	TCP_LAST_ACK,
	TCP_LISTEN,
	TCP_CLOSING,
	TCP_NEW_SYN_RECV,
};
EXPORT(enum, tcp_state);
enum sock_flags { SOCK_DEAD, SOCK_DONE, SOCK_KEEPOPEN = 3, SOCK_LINGER, SOCK_RCU_FREE };
enum { RCV_SHUTDOWN = 1, SHUTDOWN_MASK = 3 };
enum { IPPROTO_IPIP = 4, IPPROTO_TCP = 6, IPPROTO_UDP = 17, IPPROTO_IPV6 = 41, IPPROTO_GRE = 47 };
enum { IPPROTO_MPTCP = 262 };
enum { SO_EE_ORIGIN_ICMP = 2, SO_EE_ORIGIN_ICMP6 };
enum { ETH_P_IP = 0x0800, ETH_P_IPV6 = 0x86dd };
enum { SOCK_STREAM = 1, SOCK_NOSPACE = 2, SS_UNCONNECTED = 1, O_NONBLOCK = 04000 };
enum { S_IFMT = 0170000, S_IFSOCK = 0140000 };
enum {
	EINTR = 4,
	EAGAIN = 11,
	EPIPE = 32,
	ECONNRESET = 104,
	EISCONN = 106,
	ETIMEDOUT = 110,
	EALREADY = 114,
	EINPROGRESS = 115,
	ERESTARTSYS = 512,
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct list_head { struct list_head *next; };
struct in6_addr { u32 words[4]; };
struct sk_buff_head { struct sk_buff *prev; u32 qlen; };

struct sock_common {
	u16 skc_dport;
	u16 skc_num;
	u16 skc_family;
	u8 skc_state;
	possible_net_t skc_net;
	struct in6_addr skc_v6_daddr;
	struct in6_addr skc_v6_rcv_saddr;
	unsigned long skc_flags;
	struct hlist_node skc_node;
};
struct sock {
	struct sock_common __sk_common;
	atomic_t sk_drops;
	struct { atomic_t rmem_alloc; } sk_backlog;
	int sk_rcvbuf;
	int sk_wmem_queued;
	long sk_rcvtimeo;
	struct dst_entry *sk_dst_cache;
	u64 sk_route_caps;
	u16 sk_type;
	u16 sk_protocol;
	u8 sk_shutdown;
	unsigned long sk_lingertime;
	int sk_err;
	int sk_err_soft;
	struct sk_buff_head sk_error_queue;
	kuid_t sk_uid;
	u32 sk_ack_backlog;
	u32 sk_max_ack_backlog;
	struct socket *sk_socket;
};
typedef enum { SS_FREE } socket_state;
struct wait_queue_head { struct list_head head; };
struct socket_wq { struct wait_queue_head wait; };
struct socket {
	socket_state state;
	unsigned long flags;
	struct file *file;
	struct sock *sk;
	struct socket_wq wq;
};
struct socket_alloc { struct inode vfs_inode; };
struct inet_sock { u16 inet_sport; };
struct request_sock { u8 num_retrans; };
struct tcp_request_sock { u32 rcv_isn; };
struct request_sock_queue { u8 rskq_defer_accept; atomic_t qlen; };
struct inet_connection_sock {
	struct request_sock_queue icsk_accept_queue;
	void *icsk_ulp_data;
	u8 icsk_retransmits;
	u8 icsk_probes_out;
	struct { u32 lrcvtime; } icsk_ack;
};
struct inet_timewait_sock { u8 tw_substate; };
struct tcp_sack_block { u32 start_seq; u32 end_seq; };
struct tcp_options_received { u8 num_sacks; };
struct minmax_sample { u32 v; };
struct minmax { struct minmax_sample s[3]; };
struct rb_root { void *rb_node; };
struct tcp_sock {
	u64 bytes_received;
	u64 bytes_sent;
	u64 bytes_acked;
	u64 bytes_retrans;
	u64 tcp_wstamp_ns;
	u64 delivered_mstamp;
	u64 first_tx_mstamp;
	u32 chrono_start;
	u32 segs_out;
	u32 data_segs_in;
	u32 data_segs_out;
	u32 delivered;
	u32 sacked_out;
	u32 dsack_dups;
	u32 rcv_ooopack;
	u32 rcv_nxt;
	u32 rcv_wup;
	u32 rcv_wnd;
	u32 copied_seq;
	u32 snd_una;
	u32 snd_nxt;
	u32 snd_wnd;
	u32 snd_cwnd;
	u32 mss_cache;
	u16 advmss;
	u32 write_seq;
	u32 rcv_tstamp;
	u32 lsndtime;
	u32 srtt_us;
	u32 total_retrans;
	u32 tsoffset;
	u16 tcp_header_len;
	struct { u64 time; } rcvq_space;
	struct minmax rtt_min;
	struct tcp_options_received rx_opt;
	struct tcp_sack_block selective_acks[4];
	struct tcp_sack_block recv_sack_cache[4];
	struct rb_root out_of_order_queue;
	struct list_head tsorted_sent_queue;
	bool is_mptcp;
};
struct mptcp_subflow_context { struct sock *conn; };
struct mptcp_sock { struct sock *first; };

/* Linux 6.8 packed the two ends of the range into one word. */
struct net___port_pair { struct { struct { int range[2]; } ip_local_ports; } ipv4; };
struct net___port_word { struct { struct { u32 range; } ip_local_ports; } ipv4; };

struct inet_hashinfo { void *ehash; u32 ehash_mask; };
struct inet_timewait_death_row { struct inet_hashinfo *hashinfo; };
/* From Linux 5.18 to 6.0 this member was a pointer. */
struct net___row_within { struct { struct inet_timewait_death_row tcp_death_row; } ipv4; };
struct net___row_apart { struct { struct inet_timewait_death_row *tcp_death_row; } ipv4; };

struct sock_extended_err { u32 ee_errno; u8 ee_origin; u8 ee_type; u8 ee_code; };
struct sock_exterr_skb { struct sock_extended_err ee; };

struct dst_entry { struct net_device *dev; u16 flags; };
struct skb_shared_info { u16 gso_size; };
struct sk_buff {
	struct net_device *dev;
	struct sock *sk;
	unsigned long _skb_refdst;
	unsigned long _nfct;
	char cb[48];
	int skb_iif;
	u32 mark;
	u16 protocol;
	u16 transport_header;
	u16 network_header;
	u16 mac_header;
	u32 tail;
	u32 end;
	u8 *head;
	u8 *data;
};

#pragma clang attribute pop

#endif

#define TCP_SOCK(sk) ((struct tcp_sock *)(sk))
#define CONNECTION_SOCK(sk) ((struct inet_connection_sock *)(sk))

/* The TCP socket that carries an MPTCP socket's first subflow. MPTCP's structs are in no header,
 * so BCC gives NULL. */
INLINE struct sock *first_subflow(struct sock *mptcp)
{
#ifndef ENGINE_BCC
	if (FIELD_EXISTS(((struct mptcp_sock *)mptcp)->first))
		return READ(((struct mptcp_sock *)mptcp)->first);
#endif
	return NULL;
}

INLINE bool is_subflow(struct sock *sk)
{
#if !defined(ENGINE_BCC) || defined(CONFIG_MPTCP)
	if (FIELD_EXISTS(TCP_SOCK(sk)->is_mptcp))
		return READ(TCP_SOCK(sk)->is_mptcp);
#endif
	return false;
}

/* The first subflow of the MPTCP connection that `sk` joined, or NULL. */
INLINE struct sock *joined_subflow(struct sock *sk)
{
#ifndef ENGINE_BCC
	if (is_subflow(sk)) {
		struct mptcp_subflow_context *subflow = READ(CONNECTION_SOCK(sk)->icsk_ulp_data);
		struct sock *first = first_subflow(READ(subflow->conn));

		return first == sk ? NULL : first;
	}
#endif
	return NULL;
}

/* The namespace's ephemeral ports: the highest in the upper half, the lowest in the lower. */
INLINE u32 local_port_range(struct net *net)
{
	u32 range[2] = {};

#ifdef ENGINE_BCC
	bpf_probe_read_kernel(range, sizeof(net->ipv4.ip_local_ports.range),
			      &net->ipv4.ip_local_ports.range);
#else
	struct net___port_word *packed = (void *)net;

	if (FIELD_EXISTS(packed->ipv4.ip_local_ports.range))
		range[0] = READ(packed->ipv4.ip_local_ports.range);
	else
		READ_INTO(range, ((struct net___port_pair *)net)->ipv4.ip_local_ports.range);
#endif
	return range[1] << 16 | range[0];
}

/* The hash tables that have the namespace's TCP sockets. Most namespaces share the host's. */
INLINE struct inet_hashinfo *socket_tables_of(struct net *net)
{
	struct inet_timewait_death_row *row;

#ifdef ENGINE_BCC
	row = (void *)&net->ipv4.tcp_death_row;
	if (sizeof(net->ipv4.tcp_death_row) == sizeof(row))
		row = READ(*(void **)row);
#else
	struct net___row_apart *apart = (void *)net;

	if (FIELD_EXISTS(apart->ipv4.tcp_death_row))
		row = READ(apart->ipv4.tcp_death_row);
	else
		row = &((struct net___row_within *)net)->ipv4.tcp_death_row;
#endif
	return READ(row->hashinfo);
}
