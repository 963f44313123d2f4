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
