"""Prints docs/causes.md from the tables of causes and drops. A test fails if it is stale."""

from itertools import groupby

from cmtrace.causes import CAUSES
from cmtrace.drops import DROPS

print("""\
# Causes

An errno is not a cause: ECONNREFUSED alone has several. cmtrace names a cause only on evidence.
Where it has none, it says `refused` or `no_reply`, and what to run on the other host. An event's
`detail` has the facts of its own case. `cmtrace explain CAUSE` prints a row of this table, and
`cmtrace explain ERRNO` the causes behind an errno.

- When both ends are on one kernel (loopback, containers, through any NAT), the client's `connect`
  carries the cause found at the server, even under a filter that hides the server.
- A SYN is known by its sequence number and its source port or, where NAT changes that port, its TCP
  timestamp. A proxy or anything else that changes the number, or both the port and the timestamp,
  ends the trail: the client gets `refused` or `no_reply`. With `net.ipv4.tcp_timestamps=0` the
  number alone decides, so in a flood another host's SYN can, rarely, pass for the client's.
- A drop is the cause of a failed connect only if it befell the last SYN. If a later SYN got past
  it, the `detail` notes the drop. A connect that succeeds late carries the cause of its last drop.
- A server's own `reject` may say `firewall_drop` where its client knows `firewall_reject`: no hook
  sees the firewall's reset or ICMPv6 answer leave.
- Some causes need function hooks: see [Kernels](kernels.md).

<!-- Made by scripts/causes_page.py from cmtrace/causes.py and cmtrace/drops.py. -->

| Cause | Protocols | The application may see | Meaning | What to check |
|---|---|---|---|---|""")
for cause in CAUSES.values():
    protocols, errnos = ", ".join(cause.protocols).upper(), ", ".join(cause.errnos)
    print(f"| `{cause.name}` | {protocols} | {errnos} | {cause.meaning} | {cause.check} |")

print("""
## Drop reasons

An event's `drop_reason` is the kernel's own name for a drop, without `SKB_DROP_REASON_`.
`cmtrace explain NAME` prints a row of this table. Run its commands in the namespace of the drop.
Newer kernels have more names, and give them in more places: an older one may say `NOT_SPECIFIED`
for the same drop. Names in one row mean the same, or belong to different versions.

| Reason | What befell the packet | What to check |
|---|---|---|""")
for drop, names in groupby(DROPS, DROPS.__getitem__):
    print(f"| {', '.join(f'`{name}`' for name in names)} | {drop.meaning} | {drop.check} |")
