"""Seeded random rulesets for the router of a Routed world, and SYNs to send through them."""

import itertools
import random
from collections import defaultdict
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from tests.live.networks import LAN, WAN, endpoint
from tests.live.world import BEYOND, CLIENT, LOOPBACK

PORTS = (22, 25, 80, 443, 5432, 8080)
#: The hooks that a SYN passes on each way through the router.
WAYS = {
    "in": ("prerouting", "input"),
    "through": ("prerouting", "forward", "postrouting"),
    "out": ("output", "postrouting"),
    "loop": ("output", "postrouting", "prerouting", "input"),
}
_TABLES = {
    "prerouting": ("raw", "mangle", "mangle"),
    "input": ("mangle", "filter", "filter", "security"),
    "forward": ("mangle", "filter", "filter", "security"),
    "output": ("raw", "mangle", "filter", "filter"),
    "postrouting": ("mangle",),
}
#: The share of matches that depend on chance, on earlier packets or on what cmtrace is not told.
UNJUDGED_SHARE = 0.08
_UNJUDGED = (
    ("limit rate 1/hour burst 1 packets", "-m limit --limit 1/hour --limit-burst 1"),
    (
        "limit rate over 100/second burst 5 packets",
        "-m hashlimit --hashlimit-above 100/sec --hashlimit-name h",
    ),
    ("numgen inc mod 2 0", "-m statistic --mode nth --every 2 --packet 0"),
    ("quota over 100 bytes", "-m recent --rcheck --seconds 60 --name seen"),
    ("tcp option maxseg size 1000-1500", "-m tcpmss --mss 1000:1500"),
)


class Syn(NamedTuple):
    sender: str
    address: str
    port: int
    ttl: int
    tos: int
    mark: int


class Ruleset:
    """`script` is for nft or iptables-restore, and `ipsets` for `ipset restore`."""

    def __init__(self, seed, backend):
        self.random, self.is_nft = random.Random(f"{backend} {seed}"), backend == "nftables"
        self.ip = self.random.choice((4, 6))
        self.family = "ip" if self.ip == 4 else "ip6"
        self.way = self.random.choice(("in", "in", "through", "through", "out", "loop"))
        self._addresses = [each[self.ip] for each in (CLIENT, WAN, LAN, BEYOND, LOOPBACK)]
        self._names = itertools.count(1000 * seed)

    def renew(self):
        """Makes rules for its way. It is called again if they drop nothing."""
        self.ipsets = ""
        self._declarations, self._rules = defaultdict(list), defaultdict(list)
        self._hooked = set()
        for hook in WAYS[self.way]:
            for _ in range(self.random.choice((0, 1, 1, 2))):
                self._base_chain(hook)
            if hook in ("prerouting", "output", "postrouting"):
                self._nat(hook)
        if self.is_nft:
            tables = [(name, "\n".join(lines)) for name, lines in self._declarations.items()]
            self.script = "".join(f"table {name} {{\n{body}\n}}\n" for name, body in tables)
        else:
            self.script = "".join(
                self._iptables_table(name)
                for name in ("raw", "mangle", "nat", "filter", "security")
            )

    def _iptables_table(self, name):
        """A policy that is not given would stay as the last ruleset left it."""
        unused = [
            hook for hook in _TABLES if name in _TABLES[hook] and (name, hook) not in self._hooked
        ]
        policies = [f":{hook.upper()} ACCEPT" for hook in unused]
        return "\n".join(
            [f"*{name}", *policies, *self._declarations[name], *self._rules[name], "COMMIT\n"]
        )

    def syn(self):
        pick, ip = self.random.choice, self.ip
        sender, address = pick(
            {
                "in": [("client", WAN), ("client", LAN), ("server", LAN)],
                "through": [("client", BEYOND), ("client", BEYOND), ("server", CLIENT)],
                "out": [("router", BEYOND), ("router", CLIENT)],
                "loop": [("router", LOOPBACK), ("router", WAN)],
            }[self.way]
        )
        return Syn(
            sender, address[ip], pick(PORTS), pick((5, 64, 64)), pick((0, 0, 32)), pick((0, 0, 1))
        )

    def _chance(self, share):
        return self.random.random() < share

    def _name(self, prefix):
        return f"{prefix}{next(self._names)}"

    def _base_chain(self, hook):
        pick, policy = self.random.choice, "drop" if self._chance(0.25) else "accept"
        if self.is_nft:
            table = pick(("inet one", "inet two", f"{self.family} three"))
            priority = pick((-300, -150, -10, 0, 0, 0, 10, 200))
            name = self._name(f"{hook}_")
            rules = self._chain_rules(table, hook, 0)
            head = f"type filter hook {hook} priority {priority}; policy {policy};"
            self._declare(table, name, [head, "meta l4proto != tcp accept"], rules)
        elif (table := pick(_TABLES[hook]), hook) not in self._hooked:
            self._hooked.add((table, hook))
            self._declarations[table].append(f":{hook.upper()} {policy.upper()}")
            self._declare(
                table, hook.upper(), ["! -p tcp -j ACCEPT"], self._chain_rules(table, hook, 0)
            )

    def _declare(self, table, name, head, rules):
        """Answers to a SYN are let through, so that no more than one packet is dropped."""
        marks_answers = head and self._chance(0.05)
        if self.is_nft:
            head = head[:1] + ["ct mark set 4"] * bool(marks_answers) + head[1:]
            answers = ["tcp flags & (syn | ack) != syn accept"] if head else []
            body = "\n".join([*head, *answers, *rules])
            self._declarations[table].append(f"chain {name} {{\n{body}\n}}")
        else:
            head = ["-j CONNMARK --set-mark 4"] * bool(marks_answers) + head
            answers = ["-p tcp ! --syn -j ACCEPT"] if head else []
            self._rules[table] += [f"-A {name} {rule}" for rule in (*head, *answers, *rules)]

    def _user_chain(self, table, hook, depth):
        name = self._name("user" if self.is_nft else "USER-")
        if not self.is_nft:
            self._declarations[table].append(f":{name} -")
        self._declare(table, name, [], self._chain_rules(table, hook, depth + 1))
        return name

    def _chain_rules(self, table, hook, depth):
        return [self._rule(table, hook, depth) for _ in range(self.random.randint(2, 7))]

    def _rule(self, table, hook, depth):
        matches = [self._match(table, hook) for _ in range(self.random.choice((1, 1, 2, 2, 3)))]
        comment = self.random.choice((None, None, "plain", "it's -j ACCEPT; { a, b } # handle 1"))
        # iptables takes each of its own options once, and nft merges two tests of one field.
        matches = [*{self._subject(match): match for match in matches}.values()]
        action = self._action(table, hook, depth)
        if self.is_nft:
            counter = ["counter"] * (self._chance(0.4) and " vmap " not in action)
            return " ".join([*matches, *counter, action, *[f'comment "{comment}"'] * bool(comment)])
        commented = [f'-m comment --comment "{comment}"'] * bool(comment)
        return " ".join(["-p tcp", *matches, *commented, action])

    def _subject(self, match):
        words = match.lstrip("! ").split()
        return words[self.is_nft or words[0] == "-m"]

    def _action(self, table, hook, depth):
        pick = self.random.choice
        kinds = ["drop"] * 5 + ["accept"] * 2 + ["return", "mark", "mark", "other"]
        kinds += ["jump", "jump", "jump", "goto", "vmap"] * (depth < 2)
        kinds += ["reject"] * 2 * (hook != "postrouting")
        kind, bit = pick(kinds), pick((1, 2, 4))
        if kind == "vmap" and self.is_nft:
            verdicts = ["drop", "accept", "return", f"jump {self._user_chain(table, hook, depth)}"]
            items = [f"{port} : {pick(verdicts)}" for port in self.random.sample(PORTS, 3)]
            if self._chance(0.5):
                return f"tcp dport vmap {{ {', '.join(items)} }}"
            items = [f"{self._address()} . {item}" for item in items]
            name = self._set(table, f"{self._address_type} . inet_service : verdict", items, "map")
            return f"{self.family} daddr . tcp dport vmap {name}"
        if kind in ("jump", "goto", "vmap"):
            name = self._user_chain(table, hook, depth)
            return f"{kind} {name}" if self.is_nft else f"-{'g' if kind == 'goto' else 'j'} {name}"
        if kind == "reject" and (self.is_nft or table == "filter"):
            icmp = "icmp" if self.ip == 4 else "icmpv6"
            choices = [
                ("reject", "-j REJECT"),
                ("reject with tcp reset", "-j REJECT --reject-with tcp-reset"),
                (f"reject with {icmp} type admin-prohibited", "-j REJECT"),
            ]
        elif kind == "mark":
            choices = [
                (f"meta mark set {bit}", f"-j MARK --set-mark {bit}"),
                (f"meta mark set mark | {bit}", f"-j MARK --or-mark {bit}"),
                (f"meta mark set mark ^ {bit}", f"-j MARK --xor-mark {bit}"),
                (f"meta mark set mark & {7 - bit}", f"-j MARK --and-mark {7 - bit}"),
                (f"ct mark set {bit}", f"-j CONNMARK --set-mark {bit}"),
                ("meta mark set ct mark", "-j CONNMARK --restore-mark"),
            ]
        elif kind == "other":
            choices = [("log group 7", "-j NFLOG --nflog-group 7")]
            if self.is_nft or table == "mangle":
                choices.append((f"{self.family} dscp set cs1", "-j DSCP --set-dscp 8"))
            if self.is_nft or table == "raw":
                choices.append(("notrack", "-j CT --notrack"))
        else:
            kind = kind.replace("reject", "drop")
            choices = [(kind, f"-j {kind.upper()}")]
        return pick(choices)[not self.is_nft]

    @property
    def _address_type(self):
        return f"ipv{self.ip}_addr"

    def _address(self):
        return self.random.choice(self._addresses)

    def _network(self):
        lengths = (16, 24, 25, 32) if self.ip == 4 else (32, 64, 121, 128)
        return ip_network(f"{self._address()}/{self.random.choice(lengths)}", strict=False)

    def _set(self, table, kind, elements, keyword="set"):
        name = self._name("set")
        flags = "flags interval;" * any("/" in each or "-" in each for each in elements)
        body = f"type {kind}; {flags} elements = {{ {', '.join(elements)} }};"
        self._declarations[table].append(f"{keyword} {name} {{ {body} }}")
        return f"@{name}"

    def _set_match(self, table, side, negated):
        """A set of addresses, of networks, or of either with a port."""
        kind = self.random.choice(("ip", "net", "ip,port", "net,port"))
        ports = self.random.sample(PORTS, 3) if "port" in kind else [None]
        hosts = [self._network() if "net" in kind else self._address() for _ in ports]
        pairs = [*zip(hosts, ports, strict=True)]
        if self.is_nft:
            elements = [f"{host} . {port}" if port else str(host) for host, port in pairs]
            name = self._set(
                table, self._address_type + " . inet_service" * ("port" in kind), elements
            )
            key = f"{self.family} {side[0]}addr" + " . tcp dport" * ("port" in kind)
            return f"{key} {'!= ' * negated}{name}"
        name = self._name("set")
        self.ipsets += f"create {name} hash:{kind} family {'inet' if self.ip == 4 else 'inet6'}\n"
        self.ipsets += "".join(f"add {name} {h}{f',tcp:{p}' if p else ''}\n" for h, p in pairs)
        return f"-m set {'! ' * negated}--match-set {name} {side}{',dst' * ('port' in kind)}"

    def _match(self, table, hook):
        pick, ip, negated = self.random.choice, self.family, self._chance(0.25)
        if self._chance(UNJUDGED_SHARE):
            return pick(_UNJUDGED)[not self.is_nft]
        side, is_not, no = pick(("src", "dst")), "!= " * negated, "! " * negated
        if self._chance(0.15):
            return self._set_match(table, side, negated)
        addr, network, low = f"{side[0]}addr", self._network(), ip_address(self._address())
        port, ports, bit = pick(PORTS), sorted(self.random.sample(PORTS, 3)), pick((1, 2, 4))
        listed = ",".join(map(str, ports))
        state = pick(("new", "new", "established,related", "invalid", "new,untracked"))
        ttl, xt_ttl = ("ttl", "ttl") if self.ip == 4 else ("hoplimit", "hl")
        device, wildcard = pick(("wan0", "lan0", "lo", "wan*", "l*")), {ord("*"): "+"}
        choices = [
            *[(f"tcp dport {is_not}{port}", f"-m tcp {no}--dport {port}")] * 3,
            (f"tcp dport {is_not}{{ {listed} }}", f"-m multiport {no}--dports {listed}"),
            (
                f"th dport {is_not}{ports[0]}-{ports[1]}",
                f"-m tcp {no}--dport {ports[0]}:{ports[1]}",
            ),
            ("tcp sport >= 1024", f"-m multiport {no}--ports 1:30,{port}"),
            *[(f"{ip} {addr} {is_not}{network}", f"{no}-{side[0]} {network}")] * 2,
            (
                f"{ip} {addr} {is_not}{low}-{low + 9}",
                f"-m iprange {no}--{side}-range {low}-{low + 9}",
            ),
            (f"ct state {no}{state}", f"-m conntrack {no}--ctstate {state}"),
            (f"ct state {is_not}{{ {state} }}", f"-m state {no}--state {state}"),
            (f"ct status {no}dnat", f"-m conntrack {no}--ctstate DNAT"),
            (
                f"meta l4proto tcp ct original proto-dst {is_not}{port}",
                f"-m conntrack {no}--ctorigdstport {port}",
            ),
            (
                f"ct original {ip} {addr} {is_not}{network}",
                f"-m conntrack --ctstate NEW,INVALID {no}--ctorig{side} {network}",
            ),
            (f"ct mark {is_not}{bit}", f"-m connmark {no}--mark {bit}"),
            (f"meta mark {is_not}{bit}", f"-m mark {no}--mark {bit}"),
            (f"meta mark & {bit} {is_not or '== '}0", f"-m mark {no}--mark 0/{bit}"),
            (f"tcp flags & (syn | rst) {is_not or '== '}syn", f"-m tcp {no}--syn"),
            (f"tcp flags {no}fin,urg", f"-m tcp {no}--tcp-flags ALL NONE"),
            (f"fib {addr} type {is_not}local", f"-m addrtype {no}--{side}-type LOCAL"),
            (f"{ip} {ttl} < {pick((5, 64))}", f"-m {xt_ttl} --{xt_ttl}-lt {pick((5, 64))}"),
            (f"{ip} dscp {is_not}cs1", f"-m dscp {no}--dscp 8"),
            (f"meta length {is_not}0-70", f"-m length {no}--length 0:70"),
            (
                f"meta nfproto {is_not}ipv{self.ip}" if "inet" in table else "tcp dport < 100",
                f"-m tcp {no}--sport 0:1023",
            ),
        ]
        for letter, hooks in (
            ("i", "prerouting input forward"),
            ("o", "forward output postrouting"),
        ):
            if hook in hooks:
                name = f'{letter}ifname {is_not}"{device}"'
                index = f"{letter}if {is_not}{pick(('wan0', 'lan0', 'lo'))}"
                option = f"{no}-{letter} {device.translate(wildcard)}"
                choices += [(name, option), (index, option)]
        if hook == "output":
            choices.append((f"meta skuid {is_not}0", f"-m owner {no}--uid-owner 0"))
        if hook == "prerouting" and self.is_nft:
            choices.append((f"fib saddr . iif oif {'missing' if negated else 'exists'}", None))
        return pick(choices)[not self.is_nft]

    def _nat(self, hook):
        if not self._chance(0.4):
            return
        ports = ",".join(map(str, self.random.sample(PORTS, 3)))
        to, port = self.random.choice((BEYOND, BEYOND, LAN))[self.ip], self.random.choice(PORTS)
        target = endpoint(to, port)
        if hook == "postrouting":
            action = "masquerade random", "-j MASQUERADE --random"
        elif self.way == "loop":
            action = f"redirect to :{port}", f"-j REDIRECT --to-ports {port}"
        else:
            action = f"dnat {self.family} to {target}", f"-j DNAT --to-destination {target}"
        if self.is_nft:
            head = f"type nat hook {hook} priority {100 if hook == 'postrouting' else -100};"
            rule = f"tcp dport {{ {ports} }} meta mark set mark | 2 {action[0]}"
            self._declarations["inet one"].append(f"chain nat_{hook} {{\n{head}\n{rule}\n}}")
        else:
            match = f"-A {hook.upper()} -p tcp -m multiport --dports {ports}"
            self._rules["nat"] += [f"{match} -j MARK --or-mark 2", f"{match} {action[1]}"]
