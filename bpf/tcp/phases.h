/* The time from socket() to a connect's outcome, split into phases. */
#pragma once
#include "sockets.h"

enum phase {
	PHASE_SOCKET,
	PHASE_BIND,
	PHASE_ROUTE,
	PHASE_HANDSHAKE,
	PHASE_WAKEUP,
	PHASE_APP,
	PHASE_SETUP, /* the sum of those above */
	PHASE_RUNQUEUE,
	PHASE_ACCEPT_QUEUE,
	PHASE_NONE,
};
EXPORT(enum, phase);
#define CONNECT_PHASES PHASE_ACCEPT_QUEUE

/* By enum phase. One that did not happen, or is not known, is negative. */
struct phases {
	s64 ns[CONNECT_PHASES];
};
DEFINE_SECTION(phases, 4);

/* What is known so far of a socket that has yet to connect. */
struct setup {
	u64 born_ns;
	u64 socket_ns;
	u64 bind_ns;
	u64 connect_entered_ns;
	struct task_struct *thread;
	s64 run_delay_ns; /* the thread's, when the socket was made */
	u32 tid;
	bool caller_waits; /* a blocking connect has not returned yet */
};

DEFINE_MAP(setups, HASH, 1 << 16, struct sock *, struct setup);

INLINE struct setup *find_setup(struct sock *sk)
{
	return SETTINGS.tcp.phases ? map_find(setups, &sk) : NULL;
}

INLINE void begin_setup(struct sock *sk, u64 entered_ns)
{
	struct setup *setup = map_make(setups, &sk, BPF_ANY);

	if (!setup) {
		COUNT_FULL(SETUPS);
		return;
	}
	setup->born_ns = entered_ns;
	setup->socket_ns = bpf_ktime_get_ns() - entered_ns;
	setup->thread = running_task();
	setup->tid = bpf_get_current_pid_tgid();
	setup->run_delay_ns = run_delay_ns(setup->thread);
}

INLINE void forget_setup(struct sock *sk)
{
	if (SETTINGS.tcp.phases)
		map_delete(setups, &sk);
}

/* Adds the phases to a connect's record. `woken_ns` is when its blocked caller ran again, or 0. */
INLINE void finish_setup(struct record *record, struct sock *sk, u64 woken_ns)
{
	struct setup *setup = find_setup(sk);

	if (!setup)
		return;

	s64 *ns = ADD_SECTION(record, phases)->ns;
	u64 syn_ns = record->time_ns - record->elapsed_ns;
	u64 route_ns = setup->connect_entered_ns ? syn_ns - setup->connect_entered_ns : 0;
	/* The thread may have exited, and its memory become another's. */
	bool thread_lives = (u32)READ(setup->thread->pid) == setup->tid;

	ns[PHASE_SOCKET] = setup->socket_ns ?: -1;
	ns[PHASE_BIND] = setup->bind_ns ?: -1;
	ns[PHASE_ROUTE] = route_ns ?: -1;
	ns[PHASE_HANDSHAKE] = record->elapsed_ns ?: -1;
	ns[PHASE_WAKEUP] = woken_ns ? woken_ns - record->time_ns : -1;
	ns[PHASE_APP] = syn_ns - setup->born_ns - setup->socket_ns - setup->bind_ns - route_ns ?: -1;
	ns[PHASE_SETUP] = (woken_ns ?: record->time_ns) - setup->born_ns;
	ns[PHASE_RUNQUEUE] = setup->run_delay_ns >= 0 && thread_lives ?
				     run_delay_ns(setup->thread) - setup->run_delay_ns : -1;
	forget_setup(sk);
}
