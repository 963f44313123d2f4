"""What each of two guests does: python3 -m tests.guest.two_hosts NAME

It leaves its recording, and in facts.json what it knows without the tracer.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.live.program import Running
from tests.live.world import eventually
from tests.program import CMTRACE
from tests.rdma.fabric import DEVICE, shell

CLIENT, SERVER = "alpha", "beta"
ADDRESSES = {CLIENT: "192.0.2.1", SERVER: "192.0.2.2"}
LOSES_REQ, LOSES_REP, PERFTEST = 7001, 7002, 7003
#: An EtherType for local experiments. The link holds such a frame until the other guest sends one.
MEETING = 0x88B5
_NETDEV = "eth0"
_PATIENCE_S = 600


def join_the_link(name):
    socket.sethostname(name)
    shell(f"""
        modprobe -q crc32_generic || true  # newer kernels have no such module, and need none
        modprobe -a virtio_net ib_uverbs rdma_ucm rdma_rxe
        ip address add {ADDRESSES[name]}/24 dev {_NETDEV}
        ip link set {_NETDEV} up
        rdma link add {DEVICE} type rxe netdev {_NETDEV}
    """)
    state = Path(f"/sys/class/net/{_NETDEV}/operstate")
    eventually(lambda: state.read_text() == "up\n", "the link", _PATIENCE_S)


class Meetings:
    def __init__(self):
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(MEETING))
        self._socket.settimeout(_PATIENCE_S)

    def meet(self):
        """Waits until the other guest has come as far."""
        self._socket.sendto(b"here", (_NETDEV, MEETING, 0, 0, b"\xff" * 6))
        self._socket.recv(64)

    def read_the_clock(self):
        """Two times, between which lies a moment that is also between the other guest's two."""
        self.meet()  # so that neither waits long in the next
        before_ns = time.time_ns()
        self.meet()
        return before_ns, time.time_ns()


def is_listening(port):
    ids = subprocess.check_output(["rdma", "resource", "show", "cm_id"], text=True)
    sockets = subprocess.check_output(["ss", "-Hltn"], text=True)
    return any("LISTEN" in line and f":{port} " in line for line in (ids + sockets).splitlines())


def commands(port):
    if port == PERFTEST:
        command = f"ib_send_bw -d {DEVICE} -x 1 -n 5 -s 64 -F -p {port}"
        return {SERVER: command, CLIENT: f"{command} {ADDRESSES[SERVER]}"}
    command = f"rping -C 1 -a {ADDRESSES[SERVER]} -p {port}"
    return {SERVER: f"{command} -s", CLIENT: f"{command} -c"}


def converse(name, port, meetings):
    """Runs this guest's program to its end."""
    if name == CLIENT:
        meetings.meet()
    program = subprocess.Popen(commands(port)[name].split(), stdout=subprocess.PIPE, text=True)
    if name == SERVER:
        eventually(lambda: is_listening(port), "the listener", _PATIENCE_S)
        meetings.meet()
    output, _ = program.communicate(timeout=_PATIENCE_S)
    assert program.returncode == 0, output
    return {"pid": program.pid, "output": output}


def main(name):
    results = Path(os.environ["KEEP"])
    join_the_link(name)
    meetings = Meetings()
    record = [CMTRACE, "record", "--events", "all", "-o", results / "recording.jsonl"]
    recorder = Running(record, results / "record", _PATIENCE_S)
    clocks_ns = [meetings.read_the_clock()]
    programs = {port: converse(name, port, meetings) for port in (LOSES_REQ, LOSES_REP, PERFTEST)}
    clocks_ns.append(meetings.read_the_clock())
    recorder.stop()
    facts = {"programs": programs, "clocks_ns": clocks_ns}
    (results / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1])
