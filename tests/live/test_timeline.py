"""A live `timeline`."""

import json
import resource
import time
from contextlib import suppress

import pytest

from tests.live import loads
from tests.live.actors import PATIENCE_S
from tests.live.networks import PUBLISHED, WAN, connected
from tests.live.world import BEYOND, PORT, SERVER, both_versions, eventually, failing_with
from tests.program import rows

pytestmark = pytest.mark.native


def fail_to_accept(listener, stop):
    """Gives how often, once the file `stop` exists."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    failures, deadline = 0, time.monotonic() + 2 * PATIENCE_S
    while not stop.exists() and time.monotonic() < deadline:
        with suppress(OSError):
            failures += 1
            listener.accept()
        time.sleep(0.001)
    return failures


def test_a_server_that_loops_on_emfile_holds_up_no_other_ladder(net, program, tmp_path):
    timeline = program.json("timeline", "--failed")
    listener = net.server.listen(SERVER[4], PORT)
    net.client.connect(SERVER[4], PORT)
    net.server.begin(fail_to_accept, listener, tmp_path / "stop")
    eventually(lambda: "fd_limit" in timeline.out.read_text(), "the server's own ladder")
    net.client.call(loads.knock, SERVER[4], [81])
    eventually(lambda: "no_listener" in timeline.out.read_text(), "the other ladder")
    (tmp_path / "stop").touch()
    failures = net.server.result()

    ladders = [row for row in timeline.rows() if row["cause"] == "fd_limit"]
    events = [event for row in ladders for event in row["events"] if event["errno"] == "EMFILE"]
    shown = sum(event.get("count", 1) for event in events)
    assert shown + sum(row["left_out"] for row in ladders) == failures


@both_versions
def test_two_recordings_join_through_a_nat(untraced, program, tmp_path, ip):
    untraced.publish(ip)
    untraced.masquerade()
    files = [tmp_path / "client.jsonl", tmp_path / "server.jsonl"]
    recorders = [
        program.start("record", "-o", file, scope=["--netns", str(side.inode)])
        for file, side in zip(files, (untraced.near, untraced.far), strict=True)
    ]
    with failing_with("ECONNREFUSED"):
        untraced.client.connect(WAN[ip], PUBLISHED)
    listener = untraced.server.listen(BEYOND[ip], PORT)
    pairs = [connected(untraced.client, WAN[ip], PUBLISHED, listener) for _ in range(3)]
    ports = {ours.port: theirs.getpeername()[1] for ours, theirs in pairs}
    for recorder in recorders:
        recorder.stop()

    # Two real hosts' tracepoints would know nothing of the router between them.
    for file in files:
        header, *lines = map(json.loads, file.read_text().splitlines())
        plain = [{name: each[name] for name in each if "nat_" not in name} for each in lines]
        renamed = header | {"host": file.stem}
        file.write_text("".join(f"{json.dumps(each)}\n" for each in (renamed, *plain)))
    ladders = rows("timeline", "--read", files[0], "--read", files[1])
    kinds = [{event["event"]: event for event in ladder["events"]} for ladder in ladders]
    opened = [each for each in kinds if "accept" in each]
    assert {each["connect"]["lport"]: each["accept"]["rport"] for each in opened} == ports
    (refused,) = [each for each in kinds if "reject" in each]
    assert (refused["connect"]["host"], refused["reject"]["host"]) == ("client", "server")
