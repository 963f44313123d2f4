"""Made-up events and recordings, for what lies after the kernel."""

from cmtrace.events import TYPES, Socket, format_time, make
from cmtrace.model.encoding import event_lines
from cmtrace.recording.files import Files
from cmtrace.recording.header import Header

START_NS = 1_772_373_731 * 10**9  # 2026-03-01T14:02:11Z
CLIENT = {"laddr": "192.0.2.1", "lport": 40000, "raddr": "192.0.2.2", "rport": 5432}
CLIENT |= {"role": "client", "pid": 7, "comm": "psql", "conn": 1}
SERVER = {"laddr": "192.0.2.2", "lport": 5432, "raddr": "192.0.2.1", "rport": 40000}
SERVER |= {"role": "server", "pid": 812, "comm": "postgres", "conn": 2}


def event(kind="connect", at=0.0, end=CLIENT, **fields):
    """`at` is in seconds from the start."""
    known = {"time": format_time(START_NS + round(at * 1e9)), "proto": "tcp", "port": 5432}
    return make(TYPES.get(kind, Socket), **known | {"ok": True} | end | fields)


def recording(path, events, host="here", run=None):
    header = Header(format="cmtrace", version=1, host=host, run=run or path.name)
    files = Files(path, header, None, None)
    files.write(event_lines(events))
    files.close()
    return path
