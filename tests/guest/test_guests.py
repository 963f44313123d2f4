"""Debian's stock kernels pass the live scenarios, and what they record reads the same here."""

from collections import Counter
from xml.etree import ElementTree

from tests.guest import kernels
from tests.guest.views import VIEWS, show


def test_debian_offers_a_kernel():
    assert kernels.offered(), "the guests need Debian's linux-image packages: run apt-get update"


def test_the_scenarios_pass(guest):
    assert guest.status == 0, guest.log.read_text(errors="replace")[-20_000:]
    cases = list(ElementTree.parse(guest.folder / "junit.xml").iter("testcase"))
    assert not [case.get("name") for case in cases if case.find("skipped") is not None]
    ran = Counter(
        word
        for case in cases
        for word in ("[fentry", "[kprobe", "[bcc", "tests.rdma")
        if word in case.get("classname") + case.get("name")
    )
    assert ran["[fentry"] == ran["[kprobe"] > 0 and ran["tests.rdma"] > 0
    assert ran["[bcc"] == ran["[kprobe"] * guest.kernel.with_headers


def test_a_guests_recording_reads_the_same_here(guest):
    for view in VIEWS:
        assert show(view, guest.folder / "guest.jsonl.gz") == (guest.folder / view).read_text()
    assert '"proto":"rdma"' in (guest.folder / "summary").read_text()
