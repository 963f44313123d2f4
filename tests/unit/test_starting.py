"""The command's first moments, and the API's arguments."""

import ipaddress
import os
import signal
import subprocess
import sys

import pytest

import cmtrace
from tests.program import CMTRACE
from tests.unit.samples import event, recording


@pytest.fixture
def path(tmp_path):
    return recording(tmp_path / "run.jsonl", [event(at=n) for n in range(5)])


@pytest.mark.parametrize("module", ["click", "msgspec"])
def test_sigint_during_the_imports_gives_no_traceback(tmp_path, module):
    (tmp_path / f"{module}.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    result = subprocess.run(
        ["env", "--default-signal=INT", CMTRACE, "explain"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
    )
    assert (result.returncode, result.stderr) == (-signal.SIGINT, b"")


def test_every_public_name_is_there_on_first_use():
    script = "import cmtrace; assert set(cmtrace.__all__) < set(dir(cmtrace)); cmtrace.events.KINDS"
    subprocess.run([sys.executable, "-c", f"{script}; from cmtrace import *"], check=True)
    assert not hasattr(cmtrace, "Path")


@pytest.mark.parametrize("function", [cmtrace.trace, lambda **given: cmtrace.read("x", **given)])
@pytest.mark.parametrize(
    ("name", "value", "quoted"),
    [
        ("port", [], "empty"),
        ("pid", iter(()), "empty"),
        ("events", (), "empty"),
        ("port", 80.5, "80.5"),
        ("port", b"80", "b'80'"),
        ("comm", [None], "None"),
        ("comm", True, "True"),
        ("failed", "no", "'no'"),
        ("private_data", "no", "'no'"),
        ("count", "three", "three"),
        ("count", 2.5, "2.5"),
        ("count", 0, "0"),
        ("count", [3], "[3]"),
    ],
)
def test_a_bad_argument_is_named(function, name, value, quoted):
    with pytest.raises(cmtrace.BadValue) as caught:
        function(**{name: value})
    assert caught.value.option == name and quoted in str(caught.value)


@pytest.mark.parametrize("name", ["engine", "hooks", "duration", "buffer_size", "phases"])
def test_a_bad_option_of_a_trace_is_named(name):
    with pytest.raises(cmtrace.BadValue, match="-3") as caught:
        cmtrace.trace(pid=os.getpid(), **{name: -3})
    assert caught.value.option == name


@pytest.mark.parametrize("paths", [(), (None,), (3,), ("",), (["a"],), ("a\0",)])
def test_read_needs_paths(paths):
    with pytest.raises(cmtrace.BadValue, match="recording"):
        cmtrace.read(*paths)


@pytest.mark.parametrize(("count", "given"), [("3", 3), (3.0, 3), (sys.maxsize, 5)])
def test_a_count_can_be_text_or_any_whole_number(path, count, given):
    assert len(list(cmtrace.read(path, count=count))) == given


def test_an_address_can_be_an_object(path):
    for addr in (ipaddress.ip_address("192.0.2.1"), ipaddress.ip_network("192.0.0.0/8")):
        assert len(list(cmtrace.read(path, addr=addr))) == 5
