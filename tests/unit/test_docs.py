"""The manual and the shipped files say what the code does."""

import re
import subprocess
import sys
from pathlib import Path

from cmtrace.events import TYPES, Socket, columns
from tests.guest import matrix
from tests.live.test_readme import COMMANDS, LINES

ROOT = Path(__file__).parents[2]


def test_the_page_of_causes_is_up_to_date():
    page = subprocess.check_output([sys.executable, ROOT / "scripts/causes_page.py"], text=True)
    assert (ROOT / "docs/causes.md").read_text() == page


def test_every_event_and_field_is_described():
    pages = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("events", "open", "rdma"))
    fields = columns([*TYPES.values(), Socket])
    assert [name for name in (*TYPES, *fields) if f"`{name}`" not in pages] == []


def test_the_architecture_names_only_files_and_functions_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`((?:bpf|cmtrace|tests|docs|scripts)/[\w./]*)`", page)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    for name, path in re.findall(r"`(\w+)(?:\(\))?` in `([\w./]+)`", page):
        assert re.search(rf"\b{name}\b", (ROOT / path).read_text()), f"{name} in {path}"


def test_the_table_of_what_runs_where_is_up_to_date():
    assert matrix.table() in (ROOT / "docs/kernels.md").read_text()


def test_the_readme_suite_runs_every_command_in_the_readme():
    assert len(COMMANDS) == len(LINES)
    tested = {"demo", "--port", "--pid", "latency", "top", "record", "timeline", "serve", "doctor"}
    assert COMMANDS.keys() == {*tested, "sockets", "why"}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_alert_rules_fire_when_they_should():
    subprocess.run(["promtool", "check", "rules", ROOT / "deploy/alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", ROOT / "tests/unit/alerts_cases.yml"], check=True)
