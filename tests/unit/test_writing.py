"""What is written to a file, what is removed, and what is left alone."""

import errno
import os
import resource
import signal
import subprocess
import zlib
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import cmtrace
from cmtrace.errors import BadValue, CmtraceError
from cmtrace.model.batch import Batch
from cmtrace.model.encoding import event_lines
from cmtrace.recording.files import Files
from cmtrace.recording.header import Header
from cmtrace.recording.recorder import Recorder
from tests.live.world import eventually
from tests.program import CMTRACE
from tests.program import cmtrace as run
from tests.unit.samples import event, recording

HEADER = Header(format="cmtrace", version=1)


def lines(many, **fields):
    return event_lines([event(at=n / 7, conn=n + 1, **fields) for n in range(many)])


@pytest.fixture
def source(tmp_path):
    return recording(tmp_path / "in.jsonl", [event(at=n) for n in range(2000)])


def shell(script, *arguments, status=0):
    """`$@` in the script is the command."""
    return run(*arguments, prefix=["sh", "-c", script, "sh"], status=status)


def test_rotation_passes_over_names_that_are_taken(tmp_path):
    os.mkfifo(tmp_path / "run.1.jsonl")
    (tmp_path / "run.2.jsonl").symlink_to("nowhere")
    with closing(Files(tmp_path / "run.jsonl", HEADER, 4096, 2)) as files:
        files.write(lines(100))
    assert (tmp_path / "run.1.jsonl").is_fifo() and (tmp_path / "run.2.jsonl").is_symlink()
    assert len(list(tmp_path.iterdir())) == 4 and not (tmp_path / "run.jsonl").exists()


@pytest.mark.parametrize("closed_by_then", [False, True])
def test_rotation_keeps_a_file_that_has_taken_a_name_of_ours(tmp_path, closed_by_then):
    path, said = tmp_path / "run.jsonl", []
    with closing(Files(path, HEADER, 4096, 3, said.append)) as files:
        files.write(lines(12 if closed_by_then else 1))
        assert (tmp_path / "run.1.jsonl").exists() == closed_by_then
        path.unlink()
        path.write_text("precious")
        files.write(lines(100))
    assert path.read_text() == "precious" and "run.jsonl is kept" in said[0]


def test_rotation_says_how_many_events_it_removed(tmp_path):
    said = []
    with closing(Files(tmp_path / "run.jsonl.gz", HEADER, 4096, 2, said.append)) as files:
        files.write(lines(300, count=3, comm='"count":9'))
    kept = sum(each.count for each in cmtrace.read(tmp_path))
    assert 0 < kept < 900 and said[0].endswith(f"with {900 - kept} events")


def members(data):
    while data:
        member = zlib.decompressobj(31)
        yield member.decompress(data)
        assert member.eof
        data = member.unused_data


def test_a_gzip_member_is_small_and_has_whole_lines(tmp_path):
    with closing(Files(tmp_path / "run.gz", HEADER, None, None)) as files:
        files.write(lines(3000))
    _, *texts = members((tmp_path / "run.gz").read_bytes())
    assert b"".join(texts) == lines(3000)
    assert all(len(text) <= 64 << 10 and text.endswith(b"\n") for text in texts)


@contextmanager
def files_no_larger_than(size):
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


def test_a_failed_write_leaves_no_part_of_a_member(tmp_path):
    files = Files(tmp_path / "run.gz", HEADER, None, None)
    with pytest.raises(CmtraceError, match="is readable"), files_no_larger_than(10_000):
        files.write(lines(3000))
    assert len(list(members((tmp_path / "run.gz").read_bytes()))) > 1


def test_a_recording_with_no_room_for_its_header_is_removed(tmp_path):
    with pytest.raises(CmtraceError, match=os.strerror(errno.EFBIG)), files_no_larger_than(10):
        Files(tmp_path / "run.jsonl", HEADER, None, None)
    assert list(tmp_path.iterdir()) == []


def test_a_run_that_fails_still_writes_what_it_had(tmp_path):
    recorder = Recorder(Files(tmp_path / "run.jsonl", HEADER, None, None))
    for at in range(5):
        recorder.add(Batch([event(at=at)]))
    recorder.abandon()
    assert len(list(cmtrace.read(tmp_path / "run.jsonl"))) == 5


def test_a_fifo_is_never_rotated(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(BadValue):
        Files(tmp_path / "fifo", HEADER, 4096, 1)
    assert (tmp_path / "fifo").is_fifo()


@pytest.mark.parametrize(
    "script",
    [
        '"$@" -r - -o in.jsonl < in.jsonl',
        '"$@" -r - < in.jsonl >> in.jsonl',
        '"$@" -r in.jsonl >> in.jsonl',
        '"$@" -r /dev/stdin -o in.jsonl < in.jsonl',
        'mkdir d; ln in.jsonl d; "$@" -r d -o in.jsonl',
    ],
)
def test_what_is_read_is_never_written(source, script):
    before = source.read_bytes()
    assert "write elsewhere" in shell(f"cd {source.parent}; {script}", "trace", status=2).stderr
    assert source.read_bytes() == before


def test_a_new_file_in_a_folder_that_is_read_can_be_standard_output(source):
    shell(f'cd {source.parent}; "$@" -r . > new.json', "summary", "--format", "json")
    assert '"count":2000' in (source.parent / "new.json").read_text()


def test_a_pipe_that_is_no_recording_changes_no_file(tmp_path):
    (tmp_path / "old").write_text("precious")
    (tmp_path / "link").symlink_to("target")
    for name in ("old", "new", "link"):
        run("-r", "-", "-o", tmp_path / name, input="hello\n", status=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "old"]
    assert (tmp_path / "old").read_text() == "precious"


def test_an_output_is_replaced_once_the_run_begins(source, tmp_path):
    (tmp_path / "old").write_text("x" * 100_000)
    run("-r", source, "--count", 3, "-o", tmp_path / "old")
    assert (tmp_path / "old").read_text() == run("-r", source, "--count", 3).stdout


def test_a_closed_standard_error_changes_no_output(source):
    source.write_bytes(source.read_bytes() + b"damage, to give a warning\n")
    usual = run("-r", source, "--format", "json")
    assert (
        usual.stderr and shell('"$@" 2>&-', "-r", source, "--format", "json").stdout == usual.stdout
    )


def test_a_closed_standard_output_is_an_error(source):
    assert "cannot write to standard output" in shell('"$@" >&-', "-r", source, status=1).stderr


def catches(pid, number):
    mask = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(mask, 16) >> (number - 1) & 1


@contextmanager
def started(*arguments, **popen):
    with subprocess.Popen([CMTRACE, *arguments], **{"stderr": subprocess.PIPE} | popen) as process:
        try:
            eventually(lambda: catches(process.pid, signal.SIGTERM))
            yield process
        finally:
            process.kill()


def test_a_fifo_is_waited_for_until_a_reader_or_a_signal_comes(source, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with started("-r", source, "-o", fifo) as process:
        assert len(fifo.read_text().splitlines()) > 2000 and process.wait(30) == 0
    with started("-r", source, "-o", fifo) as process:
        process.terminate()
        assert process.wait(30) == 1 and b"start its reader" in process.stderr.read()


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT], ids=["apart", "together"])
def test_sigterm_ends_a_run_whose_output_is_blocked(source, stderr):
    pipes = {"stdout": subprocess.PIPE, "stderr": stderr}
    with started("-r", source, "--format", "json", **pipes) as process:
        eventually(lambda: "pipe_write" in Path(f"/proc/{process.pid}/wchan").read_text())
        process.terminate()
        assert process.wait(30) == 1
        assert not process.stderr or b"its reader took nothing" in process.stderr.read()
