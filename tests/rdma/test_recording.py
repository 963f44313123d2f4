"""A recording with both protocols. tests/guest reads it again outside the guest."""

import os
from collections import Counter
from pathlib import Path

import pytest

import cmtrace
from cmtrace.guide import rdma_demo
from tests.guest.views import VIEWS, show
from tests.live import loads
from tests.live.program import Running
from tests.program import CMTRACE

pytestmark = pytest.mark.guest_only


def test_record_holds_both_protocols(tmp_path):
    folder = Path(os.getenv("KEEP", tmp_path))
    path = folder / "guest.jsonl.gz"
    recorder = Running([CMTRACE, "record", "--pid", os.getpid(), "-o", path], tmp_path / "record")
    rdma_demo.provoke()
    loads.churn(5432, 3)
    loads.knock("127.0.0.1", [81])
    recorder.stop()

    connects = list(cmtrace.read(path, events="connect"))
    outcomes = Counter((event.proto, event.cause) for event in connects)
    assert outcomes.keys() >= {
        (p, cause) for p in ("tcp", "rdma") for cause in (None, "no_listener")
    }
    assert all(sum(e.phases_ns.values()) == e.setup_ns for e in connects if e.ok)
    for view in VIEWS:
        (folder / view).write_text(show(view, path))
