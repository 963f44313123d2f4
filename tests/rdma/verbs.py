"""Just enough of libibverbs to connect a queue pair by hand, as NCCL does, and to break one."""

import ctypes
import json
import select
import socket
import struct
import subprocess
from contextlib import suppress
from ctypes import CFUNCTYPE, c_char_p, c_int, c_void_p, create_string_buffer
from functools import cache
from ipaddress import ip_address
from pathlib import Path

from cmtrace.model.addresses import gid_of_address
from tests.live.world import eventually
from tests.rdma.fabric import DEVICE, HERE

RESET, INIT, RTR, RTS, ERR = 0, 1, 2, 3, 6
#: Two statuses of a completion.
REMOTE_ACCESS, RETRY_EXCEEDED = 10, 12
#: The members of ibv_qp_attr that each move of an RC queue pair must give.
_MASKS = {INIT: 0x39, RTR: 0x129181, RTS: 0x12E01}
_POLL_CQ, _POST_SEND = 11, 25
_RDMA_WRITE, _SEND, _SIGNALED, _INLINE = 0, 2, 2, 8


@cache
def _library():
    library = ctypes.CDLL("libibverbs.so.1", use_errno=True)
    for name in ("open_device", "alloc_pd", "create_cq", "create_qp"):
        getattr(library, f"ibv_{name}").restype = c_void_p
    library.ibv_get_device_list.restype = ctypes.POINTER(c_void_p)
    library.ibv_get_device_name.restype = c_char_p
    return library


def _make(name, *arguments):
    if not (made := getattr(_library(), f"ibv_{name}")(*arguments)):
        raise OSError(ctypes.get_errno(), name)
    return c_void_p(made)


def _open(name):
    devices = _library().ibv_get_device_list(None)
    named = (c_void_p(each) for each in iter(iter(devices).__next__, None))
    device = next(each for each in named if _library().ibv_get_device_name(each) == name.encode())
    return _make("open_device", device)


def gid_index(address, device=DEVICE):
    """The kernel adds a new address's GID in a while."""
    wanted = ip_address(gid_of_address(address))

    def find():
        for index in range(8):
            with suppress(OSError):
                gid = Path(f"/sys/class/infiniband/{device}/ports/1/gids/{index}").read_text()
                if ip_address(gid.strip()) == wanted:
                    return [index]

    return eventually(find, f"the GID of {address}")[0]


def shown(kind):
    """What `rdma resource` lists: `qp` or `cm_id`."""
    return json.loads(subprocess.check_output(["rdma", "-j", "resource", "show", kind]))


class QueuePair:
    """A reliable one, in INIT."""

    def __init__(self, device=DEVICE, depth=4):
        self._device, self._context = device, _open(device)
        self._handle = None
        self._domain = domain = _make("alloc_pd", self._context)
        self._queue = _make("create_cq", self._context, 4, None, None, 0)
        queue = self._queue.value
        wanted = struct.pack("4P5Iii", 0, queue, queue, 0, depth, 4, 1, 1, 8, 2, 0)
        try:
            self._handle = _make("create_qp", domain, create_string_buffer(wanted))
        except OSError:
            self.close()
            raise
        self.number = ctypes.c_uint32.from_address(self._handle.value + 52).value
        self.move(INIT)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        if self._handle:
            assert not _library().ibv_destroy_qp(self._handle)
        if self._context:  # a queue that is left mapped would keep the device from going
            _library().ibv_destroy_cq(self._queue)
            _library().ibv_dealloc_pd(self._domain)
            _library().ibv_close_device(self._context)
        self._handle = self._context = None

    def move(self, state, members=None):
        """`members` has bytes by their offset in ibv_qp_attr. An RC queue pair gives up quickly."""
        attributes = create_string_buffer(144)
        usual = {0: struct.pack("iii", state, 0, 3), 32: b"\2", 126: bytes([1, 1, 1, 1, 12, 1])}
        for offset, value in (usual | (members or {})).items():
            attributes[offset : offset + len(value)] = value
        if error := _library().ibv_modify_qp(self._handle, attributes, _MASKS.get(state, 1)):
            raise OSError(error, "ibv_modify_qp")

    def aim(self, qpn, address=HERE, index=None):
        index = gid_index(address, self._device) if index is None else index
        gid = socket.inet_pton(socket.AF_INET6, gid_of_address(address))
        route = gid + struct.pack("IBB7x", 0, index, 64)[:8] + struct.pack("5xBB", 1, 1)
        self.move(RTR, {28: struct.pack("I", qpn), 56: route})

    def connect(self, qpn, address=HERE, index=None, psn=0):
        self.aim(qpn, address, index)
        self.move(RTS, {24: struct.pack("I", psn)})
        return self

    def send(self):
        """Gives the completion's status."""
        return self._post(_SEND)

    def write_nothing(self):
        """It needs no key, and so succeeds."""
        return self._post(_RDMA_WRITE, pieces=0)

    def trespass(self):
        """Writes with a key that the peer never gave out."""
        return self._post(_RDMA_WRITE)

    def has_event(self):
        """Whether the adapter has told the application of something."""
        events = c_int.from_address(self._context.value + 8 * 33 + 4).value
        return bool(select.select([events], [], [], 0)[0])

    def _post(self, opcode, pieces=1):
        data, request, done = (create_string_buffer(size) for size in (8, 128, 48))
        piece = create_string_buffer(struct.pack("QII", ctypes.addressof(data), 8, 0))
        fields = (
            0,
            0,
            ctypes.addressof(piece),
            pieces,
            opcode,
            _SIGNALED | _INLINE,
            0,
            4096,
            0xBAD,
        )
        struct.pack_into("QPPiiIIQI", request, 0, *fields)
        assert not self._operation(_POST_SEND, c_void_p)(
            self._handle, request, create_string_buffer(8)
        )
        poll = self._operation(_POLL_CQ, c_int)
        eventually(lambda: poll(self._queue, 1, done), "a completion")
        return struct.unpack_from("8xi", done)[0]

    def _operation(self, place, second):
        """The library has these only as inline calls through the context's table."""
        address = c_void_p.from_address(self._context.value + 8 * (1 + place)).value
        return CFUNCTYPE(c_int, c_void_p, second, c_void_p)(address)


def join(one, other, address=HERE):
    one.connect(other.number, address)
    other.connect(one.number, address)


def break_queue_pair(qpn, mischief=QueuePair.trespass):
    """Puts another's queue pair in the error state, by a bad request in its peer's name."""

    def broke():
        with QueuePair() as ours:
            ours.aim(qpn)
            # Its own traffic moves the sequence number on, so that is read last.
            victims = [e for e in shown("qp") if e["lqpn"] == qpn and e["state"] == "RTS"]
            for victim in victims:
                ours.move(RTS, {24: struct.pack("I", victim["rq-psn"])})
                mischief(ours)
        return not victims

    eventually(broke, f"queue pair {qpn} to fail")
