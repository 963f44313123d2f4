/* The time from socket() to a connect's outcome, split into phases. */
#pragma once
#include "sockets.h"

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
	return SETTINGS.phases ? map_find(setups, &sk) : NULL;
}

INLINE void begin_setup(struct sock *sk, u64 entered_ns)
{
	struct setup *setup = map_make(setups, &sk, BPF_ANY);

	if (!setup) {
		COUNT(untracked);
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
	if (SETTINGS.phases)
		map_delete(setups, &sk);
}

/* Fills in a connect's phases. `woken_ns` is when its blocked caller ran again, or 0. */
INLINE void finish_setup(struct record *record, struct sock *sk, u64 woken_ns)
{
	struct setup *setup = find_setup(sk);
	u64 *phases = record->phases_ns;

	if (!setup)
		return;

	u64 syn_ns = record->time_ns - record->elapsed_ns;

	phases[PHASE_SOCKET] = setup->socket_ns;
	phases[PHASE_BIND] = setup->bind_ns;
	phases[PHASE_ROUTE] = setup->connect_entered_ns ? syn_ns - setup->connect_entered_ns : 0;
	phases[PHASE_HANDSHAKE] = record->elapsed_ns;
	phases[PHASE_WAKEUP] = woken_ns ? woken_ns - record->time_ns : 0;
	phases[PHASE_SETUP] = (woken_ns ?: record->time_ns) - setup->born_ns;
	phases[PHASE_APP] = syn_ns - setup->born_ns - phases[PHASE_SOCKET] - phases[PHASE_BIND] -
			    phases[PHASE_ROUTE];

	/* The thread may have exited, and its memory become another's. */
	if (setup->run_delay_ns >= 0 && (u32)READ(setup->thread->pid) == setup->tid) {
		phases[PHASE_RUNQUEUE] = run_delay_ns(setup->thread) - setup->run_delay_ns;
		record->id.verdict.signs |= SIGN_RUNQUEUE_KNOWN;
	}
	forget_setup(sk);
}
