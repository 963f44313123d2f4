// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* TCP's entry points. cmtrace/tcp/hooks.py says which of them a run attaches. */
#include "tcp/calls.h"
#include "tcp/messages.h"

#define PTR(n) ((void *)ARG(n))

OWNER_PROGRAMS

ON_TRACEPOINT(inet_sock_set_state, on_state_change(PTR(0), ARG(1), ARG(2));
	      note_state_change(PTR(0), ARG(2)))
ON_TRACEPOINT(skipped_state_change, on_skipped_state_change(PTR(0), ARG(1), ARG(2)))
ON_TRACEPOINT(tcp_destroy_sock, on_destroy(PTR(0)))
ON_TRACEPOINT(tcp_retransmit_skb, on_retransmit(PTR(0)))
ON_TRACEPOINT(tcp_retransmit_synack, on_syn_ack_resent(PTR(1)))
ON_TRACEPOINT(tcp_receive_reset, on_reset_received(PTR(0)))
ON_TRACEPOINT(tcp_send_reset, on_reset_sent(PTR(0), PTR(1)))
ON_TRACEPOINT(kfree_skb, on_drop(PTR(0), ARG(2)))
ON_TRACEPOINT(icmp_send, on_icmp_sent(PTR(0), ARG(1), ARG(2)))
ON_REQUEST(release, on_release_request(PTR(0), ARG(1)))

/* The tracer makes each call once with a marked argument, to see that the hook really runs. */
#define ON_CALL_ENTRY(function, marked, on_entry) \
	ON_ENTRY(function, (s32)ARG(marked) == SETTINGS.canary ? answer(CALLER) : on_entry)

/* These functions take the arguments of their system calls. */
#define ON_CALL(name, arguments, marked, on_entry, on_return) \
	ON_SYSCALL(name, on_entry, on_return)                 \
	ON_CALL_ENTRY(__sys_##name, marked, on_entry)         \
	ON_RETURN(__sys_##name, arguments, on_return)

ON_CALL(socket, 3, 2, on_socket_entry(), on_socket_return(RESULT))
ON_CALL(bind, 3, 0, on_call_entry(ARG(0), PTR(1)), on_bind_return(RESULT))
ON_CALL(listen, 2, 0, on_call_entry(ARG(0), NULL), on_listen_return(RESULT))
ON_CALL(connect, 3, 0, on_connect_entry(ARG(0), PTR(1)), on_connect_return(IN_SYSCALL, RESULT))

ON_SYSCALL(accept, on_call_entry(ARG(0), NULL), on_accept_syscall_return(RESULT))
ON_SYSCALL(accept4, on_call_entry(ARG(0), NULL), on_accept_syscall_return(RESULT))
ON_CALL_ENTRY(__sys_accept4, 0, on_call_entry(ARG(0), NULL))
ON_RETURN(__sys_accept4, 4, on_accept_return(RESULT))
/* It runs after the caller wakes, so it sees io_uring and callers that were already waiting. */
ON_ENTRY(security_sock_graft, on_accepted(as_tcp(PTR(0))))

/* For connects that are made without the system call: io_uring, Fast Open and the kernel's own. */
ON_ENTRY(tcp_v4_connect, enter_call(IN_CONNECT4, PTR(0), PTR(1)))
ON_RETURN(tcp_v4_connect, 3, on_connect_return(IN_CONNECT4, RESULT))
ON_ENTRY(tcp_v6_connect, enter_call(IN_CONNECT6, PTR(0), PTR(1)))
ON_RETURN(tcp_v6_connect, 3, on_connect_return(IN_CONNECT6, RESULT))

ON_ENTRY(tcp_conn_request, on_syn(PTR(2), PTR(3)))
ON_RETURN(tcp_conn_request, 4, on_syn_handled())
ON_ENTRY(tcp_v4_syn_recv_sock, on_last_ack(PTR(0), PTR(1), ETH_P_IP))
ON_ENTRY(tcp_v6_syn_recv_sock, on_last_ack(PTR(0), PTR(1), ETH_P_IPV6))
ON_ENTRY(tcp_v4_err, on_icmp_received(PTR(0)))
ON_ENTRY(tcp_v6_err, on_icmp_received(PTR(0)))
ON_RETURN(early_drop, 2, on_conntrack_eviction(RESULT))
