"""Prints docs/causes.md from the table of causes. A test fails if the page is out of date."""

from cmtrace.causes import CAUSES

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

<!-- Made by scripts/causes_page.py from cmtrace/causes.py. -->

| Cause | Protocols | The application may see | Meaning | What to check |
|---|---|---|---|---|""")
for cause in CAUSES.values():
    protocols, errnos = ", ".join(cause.protocols).upper(), ", ".join(cause.errnos)
    print(f"| `{cause.name}` | {protocols} | {errnos} | {cause.meaning} | {cause.check} |")
