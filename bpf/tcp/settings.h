/* What the loader tells the TCP programs alone. It is the member `tcp` of struct settings. */
#pragma once
#include "../engine.h"

/* The kernel's numbers differ from version to version, so the loader looks each member's name up
 * in enum skb_drop_reason. One that this kernel lacks gets a number that only reasons.h gives. */
struct drop_reasons {
	u32 not_specified;
	u32 netfilter_drop;
	u32 neigh_failed;
	u32 otherhost;
	u32 queue_purge;
	u32 cpu_backlog;
	u32 packet_sock_error;
	u32 tc_ingress;
	u32 tc_egress;
	u32 xdp;
	u32 bpf_cgroup_egress;
	u32 socket_filter;
	u32 ip_rpfilter;
	u32 ip_innoroutes;
	u32 ip_inaddrerrors;
	u32 pkt_too_big;
	u32 tcp_listen_overflow;
	u32 tcp_invalid_syn;
	u32 tcp_rfc7323_paws;
	u32 tcp_rfc7323_tw_paws;
	u32 no_socket;
	u32 ip_inhdr;
	u32 ip_outnoroutes;
	u32 neigh_queuefull;
	u32 qdisc_drop;
	/* No kernel has these two. Each stands for the reasons that its location cannot tell apart. */
	u32 socket_check;
	u32 address_check;
};

struct tcp_settings {
	struct drop_reasons drop_reasons;
	u64 stall_ns;
	u32 jiffy_ns;
	u32 max_connections;
	u32 max_listeners;
	u32 max_ports; /* for metrics, how many ports are counted by number; otherwise 0 */
	s32 canary;    /* the bad argument by which the tracer marks calls of its own */
	u32 unnamed;   /* the kernel's number for a drop that it gives no reason */
	u32 only_known_netns; /* the only namespace whose older listeners are known, or 0 for all */
	u8 gives_reasons;  /* kfree_skb has that argument */
	u8 infers_reasons; /* it names few drops, or none */
	u8 call_hooks; /* something sees the socket calls return */
	u8 function_hooks;
	u8 phases;
	u8 counting;   /* events are counted in a table, and not sent to the ring */
	u8 fallbacks;  /* failed attempts are shown, and harmless ones are told from the others */
	u8 timing;     /* their durations are counted too */
};

#define PROTOCOL_SETTINGS struct tcp_settings tcp
#define DROP_REASON(name) SETTINGS.tcp.drop_reasons.name
#define jiffies_to_ns(jiffies) ((u64)(jiffies) * SETTINGS.tcp.jiffy_ns)
