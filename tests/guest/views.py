"""Each view of a recording, without the start-up of a new process, which is slow in a guest."""

import tempfile
from pathlib import Path

from click.testing import CliRunner

from cmtrace.cli import main

VIEWS = {
    "trace": ["--events", "all"],
    "summary": ["--by", "proto,event,comm,cause"],
    "latency": [],
    "timeline": [],
}


def show(view, recording):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        arguments = [
            view,
            *VIEWS[view],
            "-r",
            str(recording),
            "--format",
            "json",
            "-o",
            str(output),
        ]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return output.read_text()
