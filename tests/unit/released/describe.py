"""Describes the installed cmtrace as a program sees it. It uses nothing but that interface.

To pin a release, run it with that release's Python: python describe.py > COMMIT.json
"""

import csv
import inspect
import json
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import click

import cmtrace
from cmtrace.cli import main

CMTRACE = str(Path(sys.executable).with_name("cmtrace"))
RECORDINGS = Path(__file__).parents[1] / "recordings"
#: The views' arguments. Each is run on the recordings of every release.
VIEWS = [
    "trace --events all",
    "trace --events connect --phases --private-data",
    "summary",
    "summary --by proto,event,errno --interval 1h --limit 3",
    "latency --by proto",
    "timeline --failed",
]
#: A tracer of nothing but its own command, which makes a connection over loopback and waits.
_SERVE = """
import signal, socket
with socket.create_server(("127.0.0.1", 0)) as listener:
    socket.create_connection(listener.getsockname()).close()
print("connected", flush=True)
signal.pause()
"""


def flags():
    def of(parameter):
        return {
            "takes_value": not parameter.is_flag,
            "repeats": parameter.multiple,
            "required": parameter.required,
            "default": parameter.default if isinstance(parameter.default, str | int) else None,
            "choices": list(getattr(parameter.type, "choices", ())),
        }

    return {
        f"{name} {spelling}": of(parameter)
        for name, command in {"cmtrace": main, **main.commands}.items()
        for parameter in command.params
        if isinstance(parameter, click.Option)
        for spelling in parameter.opts
    }


def python_api():
    def of(thing):
        if inspect.isfunction(thing):
            parameters = inspect.signature(thing).parameters.values()
            return {"parameters": [str(each.replace(annotation=each.empty)) for each in parameters]}
        return {
            "bases": [base.__name__ for base in thing.__mro__ if base.__name__[0] != "_"],
            "attributes": [name for name in dir(thing) if name[0] != "_"],
            "positional": list(getattr(thing, "__match_args__", ())),
        }

    return {name: of(getattr(cmtrace, name)) for name in cmtrace.__all__}


def show(view, form, recordings):
    reads = [f"--read={RECORDINGS / name}" for name in recordings]
    command = [CMTRACE, *view.split(), "--format", form, *reads]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def json_fields(recordings):
    """For each view and sort of row, the fields that every such row has."""
    fields = {}
    for view in VIEWS:
        for row in map(json.loads, show(view, "json", recordings)):
            sort = f"{view}: {row.get('proto')} {row.get('event')}"
            fields[sort] = sorted(row.keys() & fields.get(sort, row))
    return fields


def csv_columns(recordings):
    views = [view for view in VIEWS if not view.startswith("timeline")]
    return {view: next(csv.reader(show(view, "csv", recordings))) for view in views}


def causes():
    page = subprocess.check_output([CMTRACE, "explain"], text=True)
    return [line.split()[0] for line in page.splitlines() if line[0] != " "]


def metrics():
    """Each series' type, labels and buckets. It needs root."""
    from prometheus_client.parser import text_string_to_metric_families

    command = [CMTRACE, "serve", "--listen=127.0.0.1:0", "--", sys.executable, "-c", _SERVE]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes) as tracer:
        try:
            url = next(line.split()[-1] for line in tracer.stdout if "serving" in line)
            assert "connected\n" in tracer.stdout
            page = ""
            while "cmtrace_handshake_seconds_count" not in page:
                page = urllib.request.urlopen(url).read().decode()
        finally:
            tracer.send_signal(signal.SIGTERM)
    return {
        sample.name: {
            "type": family.type,
            "labels": sorted(sample.labels),
            "buckets": sorted({each.labels.get("le", "") for each in family.samples} - {""}),
        }
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }


if __name__ == "__main__":
    names = sorted(path.name for path in RECORDINGS.iterdir())
    parts = {
        "recordings": names,
        "flags": flags(),
        "python_api": python_api(),
        "json_fields": json_fields(names),
        "csv_columns": csv_columns(names),
        "causes": causes(),
        "metrics": metrics(),
    }

    def lines(part):
        """One entry to a line."""
        if isinstance(part, list):
            return json.dumps(part)
        entries = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in part.items())
        return "{\n" + ",\n".join(entries) + "\n}"

    print("{\n" + ",\n".join(f'"{name}": {lines(part)}' for name, part in parts.items()) + "\n}")
