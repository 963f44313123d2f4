import pytest

import cmtrace
from cmtrace.model.batch import Batch
from cmtrace.recording.files import Files
from cmtrace.recording.header import Header
from cmtrace.recording.recorder import FlightRecorder, Recorder
from tests.unit.samples import START_NS, event


def fly(path, events, max_bytes=1 << 20):
    recorder = Recorder(Files(path, Header(format="cmtrace", version=1), None, None))
    flight = FlightRecorder(recorder, ["failed"], 3 * 10**9, 2 * 10**9, max_bytes, print)
    for each in events:
        flight.add(Batch([each]))
    flight.finish()
    return list(cmtrace.read(path))


def test_it_keeps_what_surrounds_each_failure(tmp_path):
    events = [event(at=second, ok=second not in (10, 11, 30)) for second in range(40)]
    seconds = [(each.time_ns - START_NS) // 10**9 for each in fly(tmp_path / "out", events)]
    assert seconds == [*range(7, 14), *range(27, 33)]


def test_what_does_not_fit_in_memory_is_counted(tmp_path):
    events = [event(at=n / 1000, ok=n < 1008) for n in range(1009)]
    lost, *kept = fly(tmp_path / "out", events, max_bytes=50_000)
    assert lost.event == "lost" and len(kept) < 100 and lost.count + len(kept) == 1009


def test_an_evicted_event_counts_for_all_that_it_stands_for(tmp_path):
    heavy = [event("lost", ok=False, count=13_000), event("reject", count=640)]
    events = heavy + [event(at=n / 1000, ok=n < 1008) for n in range(1009)]
    written = fly(tmp_path / "out", events, max_bytes=50_000)
    assert len(written) < 100 and sum(each.count for each in written) == 13_000 + 640 + 1009


@pytest.mark.parametrize("max_bytes", [5_000, 50_000, 1 << 30])
def test_the_count_is_of_the_window_and_nothing_older(tmp_path, max_bytes):
    events = [event(at=n / 100, ok=n < 1050) for n in range(1051)]
    written = fly(tmp_path / "out", events, max_bytes)
    assert sum(each.count for each in written) == len(range(750, 1051))


def test_a_trigger_that_arrives_late_has_its_whole_window(tmp_path):
    events = [event(at=second) for second in range(12)] + [event(at=10, ok=False)]
    seconds = {(each.time_ns - START_NS) // 10**9 for each in fly(tmp_path / "out", events)}
    assert seconds == set(range(7, 12))


def test_a_loss_in_an_incident_is_written_even_if_it_is_noticed_after_it(tmp_path):
    losses = [event("lost", at=at, ok=False, count=at) for at in (60, 80)]
    events = [event(ok=False), losses[0], event(at=70), losses[1]]
    assert [each.count for each in fly(tmp_path / "out", events)] == [1, 60]
