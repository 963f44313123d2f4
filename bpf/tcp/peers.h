/* Lets the two ends of a connection meet as it opens, if both are on this kernel. Each learns the
 * other's owner, and their tuples show any NAT between them. The filters do not apply here. */
#pragma once
#include "conns.h"

#define MEETING_PLACES 4096

/* The client opens first, and leaves this. The server comes microseconds later, so an entry that
 * the next client overwrites has nearly always been read. */
struct handshake {
	u64 flow;
	struct connector client; /* its socket is NULL if the client is on another host */
	u64 began_ns;            /* this and the rest are set if its tuple has hidden the client */
	struct tuple tuple;
	struct owner owner;
};
DEFINE_MAP(handshakes, ARRAY, MEETING_PLACES, u32, struct handshake);

/* What NAT made of a connect that was reported before its server had opened. */
struct late_translation {
	u64 conn;
	struct tuple tuple;
};
EXPORT(struct, late_translation);
DEFINE_RING(late_translations);

/* The child that a listener last had on this CPU. Its handshake ends before any other's. */
struct birth {
	struct sock *child;
	struct sock *listener;
	u64 jiffies;
};
DEFINE_MAP(last_birth, PERCPU_ARRAY, 1, u32, struct birth);

INLINE struct sock *listener_of(struct sock *child)
{
	struct birth *birth = map_single(last_birth);

	return birth && birth->child == child ? birth->listener : NULL;
}

INLINE bool was_just_born(struct sock *child)
{
	struct birth *birth = map_single(last_birth);

	return birth && birth->child == child && birth->jiffies == bpf_jiffies64();
}

INLINE struct handshake *meeting_place(u64 flow)
{
	u32 index = (flow >> HALF_FLOW_BITS) % MEETING_PLACES;

	return map_find(handshakes, &index);
}

/* Whether a connection with this client's number has just opened. */
INLINE bool has_opened(u64 attempt)
{
	struct handshake *handshake = meeting_place(attempt);

	return handshake && !((handshake->flow ^ attempt) >> HALF_FLOW_BITS);
}

/* `hidden` is the client's entry, if that is about to be deleted. */
INLINE void await_server(struct sock *sk, u64 flow, const struct conn *hidden)
{
	struct handshake *handshake = meeting_place(flow);
	struct connector *last = map_single(last_connect);

	if (!handshake || !last)
		return;
	handshake->flow = flow;
	handshake->client = last->sk == sk ? *last : (struct connector){ .sk = sk };
	handshake->began_ns = hidden ? hidden->began_ns : 0;
	if (hidden) {
		handshake->tuple = hidden->tuple;
		handshake->owner = hidden->owner;
	}
}

/* Its ports hid the client, and it now turns out that the filters want it by those after NAT. */
INLINE void restore_client(struct scratch *scratch, const struct handshake *handshake)
{
	struct record *record = &scratch->record;
	struct sock *sk = handshake->client.sk;

	if (!ends_wanted(&scratch->tuple, &scratch->other_tuple) ||
	    !owner_wanted(&handshake->owner, scratch->tuple.netns) || state_of(sk) != TCP_ESTABLISHED)
		return;

	struct conn *conn = new_conn(sk, ROLE_CLIENT, false, handshake->began_ns);

	if (!conn)
		return;
	conn->owner = handshake->owner;
	conn->flow = handshake->flow;
	conn->state = TCP_ESTABLISHED;
	conn->opened = true;
	conn->opened_ns = conn->changed_ns = bpf_ktime_get_ns();
	conn->opened_jiffies = bpf_jiffies64();
	set_translation(conn, &scratch->other_tuple);
	complete_tuple(record, conn, sk);

	u64 elapsed_ns = conn->opened_ns - conn->began_ns;

	emit_state(record, conn, TCP_SYN_SENT, TCP_ESTABLISHED, conn->opened_ns, elapsed_ns);
	start_record(record, conn, KIND_CONNECT, conn->opened_ns);
	record->elapsed_ns = elapsed_ns;
	add_retries(record, READ(TCP_SOCK(sk)->total_retrans));
	emit(record);
}

INLINE bool reports_healthy_connects(void)
{
	return kind_wanted(KIND_CONNECT) && !SETTINGS.tcp.counting && !SETTINGS.only_failed;
}

INLINE void send_late_translation(const struct conn *client, const struct tuple *translated)
{
	struct late_translation *late = bpf_ringbuf_reserve(MAP(late_translations), sizeof(*late), 0);

	if (!late)
		return;
	late->conn = client->number;
	late->tuple = *translated;
	bpf_ringbuf_submit(late, BPF_RB_NO_WAKEUP);
}

/* The scratch has the client's tuple, and then the server's. */
INLINE void share_translation(struct scratch *scratch, const struct handshake *handshake,
			      struct conn *server)
{
	struct conn *client = find_conn(handshake->client.sk);

	swap_ends(&scratch->tuple);
	if (server)
		set_translation(server, &scratch->tuple);
	swap_ends(&scratch->tuple);
	swap_ends(&scratch->other_tuple);
	if (!client) {
		if (handshake->began_ns)
			restore_client(scratch, handshake);
		return;
	}
	if (!client->has_translation && !client->holding && reports_healthy_connects())
		send_late_translation(client, &scratch->other_tuple);
	set_translation(client, &scratch->other_tuple);
}

INLINE struct conn *find_client(const struct handshake *handshake)
{
	struct conn *client = find_conn(handshake->client.sk);

	return client && client->flow == handshake->flow ? client : NULL;
}

INLINE const struct owner *owner_of_client(struct scratch *scratch, const struct handshake *handshake,
					   const struct conn *client)
{
	if (client)
		return &client->owner;
	if (handshake->began_ns)
		return &handshake->owner;
	connector_owner(&scratch->record.id.owner, &handshake->client);
	return &scratch->record.id.owner;
}

/* The server's end has opened. Gives whether its client is here, and has another tuple. */
SUBPROGRAM int meet_client(u32 slot, u64 server_address, u64 flow)
{
	struct sock *sk = (struct sock *)server_address;
	struct handshake *handshake = meeting_place(flow);
	struct scratch *scratch = map_find(scratches, &slot);

	if (!handshake || !scratch)
		return false;
	if (handshake->flow != flow || !handshake->client.sk) {
		handshake->flow = flow;
		handshake->client.sk = NULL;
		return false;
	}

	/* A client that its tuple has hidden has no entry. */
	struct conn *client = handshake->began_ns ? NULL : find_client(handshake), *server = find_conn(sk);

	if (!client && !handshake->began_ns && is_null(server))
		return false; /* no NAT can change what hides these two */
	if (client)
		scratch->tuple = client->tuple;
	else if (handshake->began_ns)
		scratch->tuple = handshake->tuple;
	else
		read_tuple(&scratch->tuple, handshake->client.sk);
	if (server) {
		scratch->other_tuple = server->tuple;
		set_peer(&server->peer, owner_of_client(scratch, handshake, client),
			 scratch->tuple.netns);
	} else {
		read_tuple(&scratch->other_tuple, sk);
		server = find_conn(listener_of(sk));
	}
	if (client && server)
		set_peer(&client->peer, &server->owner, scratch->other_tuple.netns);
	return !mirrored(&scratch->tuple, &scratch->other_tuple);
}

SUBPROGRAM int note_translation(u32 slot, u64 server_address, u64 flow)
{
	struct handshake *handshake = meeting_place(flow);
	struct scratch *scratch = map_find(scratches, &slot);

	if (handshake && scratch && handshake->flow == flow)
		share_translation(scratch, handshake, find_conn((struct sock *)server_address));
	return 0;
}

/* If the server has an entry, that has its tuple. */
INLINE void server_opened(struct record *record, struct sock *sk, u64 flow)
{
	if (meet_client(slot_of(record), (u64)sk, flow))
		note_translation(slot_of(record), (u64)sk, flow);
}

/* The running task has accepted the connection, and so is now its client's peer. */
SUBPROGRAM int introduce_acceptor(u64 flow)
{
	struct handshake *handshake = meeting_place(flow);
	struct conn *client = handshake && handshake->flow == flow ? find_client(handshake) : NULL;
	struct owner owner;

	if (!client)
		return 0;
	running_owner(&owner);
	set_peer(&client->peer, &owner, client->peer.netns);
	return 0;
}
