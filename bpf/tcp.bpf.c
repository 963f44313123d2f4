// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
/* The TCP programs. Each header ends with the entry points of its own handlers, and
 * cmtrace/tcp/hooks.py says which of them a run attaches. */
#include "tcp/settings.h"

#include "tcp/calls.h"
#include "tcp/inventory.h"
#include "tcp/messages.h"
#include "tcp/queues.h"

OWNER_PROGRAMS
