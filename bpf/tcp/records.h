/* The record: one event, as evidence. Python derives these layouts from the object's BTF. */
#pragma once
#include "../owners.h"

enum role { ROLE_UNKNOWN, ROLE_CLIENT, ROLE_SERVER };
enum segment { SEGMENT_NONE, SEGMENT_SYN, SEGMENT_SYN_ACK, SEGMENT_RST, SEGMENT_ACK };

/* What the kernel saw. Python names the cause. */
enum sign {
	SIGN_FAILED = 1 << 0,
	SIGN_RETRIED = 1 << 1,
	SIGN_ORPHANED = 1 << 2, /* no application was there to get the errno */
	SIGN_AT_ONCE = 1 << 3,  /* the call failed before any packet left */
	SIGN_IN_BIND = 1 << 4,
	SIGN_PORT_SOUGHT = 1 << 5, /* it got as far as claiming a port */
	SIGN_NO_PORT = 1 << 6,
	SIGN_RESET_RECEIVED = 1 << 7,
	SIGN_ICMP = 1 << 8,
	SIGN_DROP_INBOUND = 1 << 9, /* the packet was dropped after arriving, not on its way out */
	SIGN_DROP_OF_REPLY = 1 << 10,
	SIGN_ACCEPT_QUEUE_FULL = 1 << 11,
	SIGN_SYN_QUEUE_FULL = 1 << 12,
	SIGN_CONNTRACK_FULL = 1 << 13,
	SIGN_IPV6 = 1 << 14,
	SIGN_CLOSED_LOCALLY = 1 << 15,
	SIGN_CLOSED_REMOTELY = 1 << 16,
	SIGN_LISTENER = 1 << 17,
	SIGN_NOT_ACCEPTED = 1 << 18,
	SIGN_UNREAD = 1 << 19,
	SIGN_LINGER = 1 << 20,
	SIGN_UNACKED = 1 << 21,
	SIGN_KEEPALIVE = 1 << 22,
	SIGN_LATE_DATA = 1 << 23, /* data arrived after this end closed */
	SIGN_SENT = 1 << 24,
	SIGN_RUNQUEUE_KNOWN = 1 << 25,
};

enum phase {
	PHASE_SOCKET,
	PHASE_BIND,
	PHASE_ROUTE,
	PHASE_HANDSHAKE,
	PHASE_WAKEUP,
	PHASE_APP,
	PHASE_SETUP,
	PHASE_RUNQUEUE,
	PHASE_ACCEPT_QUEUE,
	PHASE_NONE,
};
#define CONNECT_PHASES PHASE_ACCEPT_QUEUE

EXPORT(enum, role);
EXPORT(enum, segment);
EXPORT(enum, sign);
EXPORT(enum, phase);

/* All that decides the cause. It has few distinct values, so tables can count by it. */
struct verdict {
	u8 kind;
	u8 role;
	u8 segment;
	u8 states; /* the old one in the upper half */
	u32 signs;
	u32 drop_reason;
	u16 error;
};

struct identity {
	struct owner owner; /* Python looks these three up at once */
	struct verdict verdict;
	u16 port; /* the service's */
	struct place place;
};

/* What befell a handshake, and where. The address is the packet's there, so after any DNAT. */
struct attempt {
	struct address address;
	struct address icmp_sender;
	u32 netns;
	u16 port;
	u8 icmp_type;
	u8 icmp_code;
	u32 queue_depth;
	u32 queue_limit;
	u32 somaxconn;
	u32 retries;
};

/* Why a call could not have its port. */
struct conflict {
	struct owner holder;
	struct address address;
	u16 lowest_port;
	u16 highest_port;
};

struct totals {
	u64 bytes_sent;
	u64 bytes_received;
	u32 unacked_bytes;
	u32 unread_bytes;
	u32 retransmits;
	u32 rtt_us;
	u32 idle_jiffies;
};

struct record {
	u64 time_ns;
	u64 conn;
	u64 elapsed_ns; /* the handshake, queue, life or state, by kind; 0 if not known */
	struct identity id;
	union {
		struct attempt attempt;
		struct conflict conflict; /* with SIGN_AT_ONCE */
		struct totals totals;
	} facts;
	u64 phases_ns[CONNECT_PHASES]; /* sent only with SETTINGS.phases; 0 for one that was skipped */
};
