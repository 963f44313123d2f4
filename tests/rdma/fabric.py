"""Soft-RoCE on one end of a veth pair, and on the other a host that says what a test tells it."""

import itertools
import socket
import struct
import subprocess
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cmtrace.host.namespaces import run_inside
from tests.rdma import mads
from tests.rdma.librdmacm import PATIENCE_S

DEVICE, NETDEV = "rxe0", "roce0"
HERE, HERE_TOO, HERE_V6 = "192.0.2.1", "192.0.2.2", "2001:db8::1"
FAR = "192.0.2.100"
#: Packets to it leave, and nothing takes them.
SILENT = "192.0.2.101"
ABSENT = "192.0.2.102"
#: On an interface with no RDMA device.
PLAIN = "198.51.100.1"

MODULES = "rpcrdma nvmet_rdma nvme_rdma rdma_ucm rdma_cm ib_cm rdma_rxe"
_ROCE_PORT = 4791
_FAR_MAC = "02:00:00:00:00:64"
_rail_numbers = itertools.count(2)


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True, timeout=120)


def remove():
    """Soft-RoCE waits for every process that has used the device, so only a later run can."""
    shell(f"""
        if [ -e /sys/class/infiniband/{DEVICE} ]; then rdma link delete {DEVICE}; fi
        if [ -e /run/netns/far ]; then
            ip link delete {NETDEV}; ip link delete plain0; ip netns delete far
        fi
        if [ -e /sys/module/ib_cm ]; then modprobe -ra {MODULES}; fi
    """)


def build():
    shell(f"""
        modprobe -q crc32_generic || true  # newer kernels have no such module, and need none
        # A device's users are removed last to first, and ib_uverbs waits for its programs to exit.
        modprobe -a veth ib_uverbs {MODULES}
        ip netns add far
        ip -batch - <<END
link set lo up
link add {NETDEV} up type veth peer name far0 address {_FAR_MAC} netns far
link add plain0 up type veth peer name plain1
link set plain1 up
address add {HERE}/24 dev {NETDEV}
address add {HERE_TOO}/24 dev {NETDEV}
address add {HERE_V6}/64 dev {NETDEV} nodad
address add {PLAIN}/24 dev plain0
END
        ip -n far address add {FAR}/24 dev far0
        ip -n far link set far0 up
        ip neighbor add {FAR} lladdr {_FAR_MAC} dev {NETDEV}
        ip neighbor add {SILENT} lladdr 02:00:00:00:00:65 dev {NETDEV}
        rdma link add {DEVICE} type rxe netdev {NETDEV}
    """)


class Rail(NamedTuple):
    device: str
    netdev: str
    address: str = "198.51.100.129"


@contextmanager
def second_rail():
    """Another device, on another subnet. After a failed send, Soft-RoCE may never send again."""
    number = next(_rail_numbers)
    device, netdev, address = rail = Rail(f"rxe{number}", f"rail{number}")
    shell(f"""
        ip link add {netdev} up type veth peer name {netdev}p; ip link set {netdev}p up
        ip address add {address}/25 dev {netdev}; rdma link add {device} type rxe netdev {netdev}
    """)
    try:
        yield rail
    finally:
        shell(f"ip link delete {netdev}")


def received_counts():
    """The kernel's own count of each message."""
    counters = Path(f"/sys/class/infiniband/{DEVICE}/ports/1/cm_rx_msgs").iterdir()
    return {counter.name.upper(): int(counter.read_text()) for counter in counters}


class FarHost:
    """Speaks RoCE v2 by hand, so it can stay silent, or say what Linux never would."""

    def __init__(self):
        self._in, self._out = run_inside(Path("/run/netns/far"), self._open)
        self._in.settimeout(PATIENCE_S)

    def close(self):
        self._in.close()
        self._out.close()

    def receive(self, name):
        """The next message of that kind."""
        while True:
            mad = self._in.recv(1024)[20:-4]
            if mad[17] == mads.ATTRIBUTES[name]:
                return mad

    def send(self, mad):
        # An unreliable datagram from QP 1 to QP 1, with the management Q_Key.
        def packet(variant):
            """The checksum takes the fields that may change on the way as all ones."""
            size, both = 52 + len(mad), variant * 0x101
            ip = struct.pack(">BBHHHBBH", 0x45, variant, size, 1, 0x4000, variant or 64, 17, both)
            ip += socket.inet_aton(FAR) + socket.inet_aton(HERE)
            udp = struct.pack(">HHHH", 50000, _ROCE_PORT, size - 20, both)
            transport = struct.pack(
                ">BBHIIII", 0x64, 0, 0xFFFF, variant << 24 | 1, 0, 0x80010000, 1
            )
            return ip + udp + transport + mad

        checksum = zlib.crc32(b"\xff" * 8 + packet(0xFF))
        self._out.sendto(packet(0) + checksum.to_bytes(4, "little"), (HERE, 0))

    @staticmethod
    def _open():
        receiver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        receiver.bind((FAR, _ROCE_PORT))
        return receiver, socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW)
