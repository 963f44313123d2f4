"""Debian's stock kernels pass their suites, and each of Debian's BCCs compiles the probes."""

import json
from xml.etree import ElementTree

import pytest

from cmtrace.causes import CAUSES
from cmtrace.loader import bcc
from cmtrace.loader.objects import open_object
from tests.guest import matrix, precompile, project, systems
from tests.guest.views import VIEWS, show


@pytest.mark.whole_matrix
@pytest.mark.parametrize(("compiler", "headers"), matrix.MIXED_BCC)
def test_bcc_compiles_against_another_releases_headers(farm, tmp_path, compiler, headers):
    """With its own release's headers it compiles every program, for the guests to load."""
    compiler, headers = systems.SYSTEMS[compiler], systems.SYSTEMS[headers]
    for system in (compiler, headers):
        systems.build(system)
    project.copy_to(tmp_path)
    for name, hooks in precompile.HOOKS.items():
        # Any one program has the compiler read every source.
        program = hooks[0].program
        request = bcc.compiler_request(open_object(name), [program])
        request = request.replace(str(project.REPOSITORY), systems.PROJECT)
        script = ["-I", "cmtrace/loader/bcc_compiler.py"]
        answer = project.run_python(compiler, tmp_path, script, headers, request, bcc.PYTHONS[0])
        assert len(json.loads(answer)[program]) > 1000


def test_the_suites_pass(farm, chosen):
    folder = farm.wait(chosen)
    log, results = (folder / "log").read_text(errors="replace"), folder / "results"
    print(systems.SYSTEMS[chosen.system].release, log[-60_000:], sep="\n")
    for suite, kinds_of_hook in chosen.suites.items():
        assert (results / f"{suite}.xml").exists(), f"the guest did not finish {suite}"
        cases = list(ElementTree.parse(results / f"{suite}.xml").iter("testcase"))
        bad = [case.get("name") for case in cases if len(case)]  # a failure, an error or a skip
        assert cases and bad == []
        for kind in filter(None, kinds_of_hook.split(",")):
            assert any(f"[{kind}" in case.get("name") for case in cases)

    # What it recorded reads the same here. The recording needs module BTF, which 5.10 lacks.
    if "rdma" in chosen.suites and chosen.system != "5.10":
        for view in VIEWS:
            assert show(view, results / "guest.jsonl.gz") == (results / view).read_text()
        assert '"proto":"rdma"' in (results / "summary").read_text()


def test_a_scenario_in_a_guest_has_seen_each_cause(farm):
    files = [farm.wait(chosen) / "results/causes" for chosen in matrix.CI]
    seen = {line for file in files for line in file.read_text().splitlines()}
    every = {f"{proto} {name}" for name, cause in CAUSES.items() for proto in cause.protocols}
    assert every - seen == set()
