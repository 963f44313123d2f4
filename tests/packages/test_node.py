"""The .deb and the image on a host with systemd and podman. node.py runs there."""

import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.packages import node

pytestmark = pytest.mark.whole_matrix

#: SYS_ADMIN, SYS_PTRACE, DAC_READ_SEARCH, SYSLOG and SYS_RESOURCE.
DAEMONSET_CAPABILITIES = sum(1 << bit for bit in (21, 19, 2, 34, 24))


def seen_by(on_guest, part):
    results = on_guest("node", ["python3", "node.py", part], [Path(node.__file__)])
    return json.loads((results / "seen.json").read_text())


@pytest.fixture(scope="module")
def deb(on_guest):
    return seen_by(on_guest, "deb")


@pytest.fixture(scope="module")
def image(on_guest):
    return seen_by(on_guest, "image")


def problems(seen, **labels):
    return sum(
        sample.value
        for family in text_string_to_metric_families(seen["page"])
        for sample in family.samples
        if sample.name == "cmtrace_problems_total" and labels.items() <= sample.labels.items()
    )


def assert_counts_the_faults(seen, **owner):
    queue = {"cause": "accept_queue_full", "port": str(node.QUEUE_PORT)}
    conntrack = {"cause": "conntrack_full", "port": str(node.CONNTRACK_PORT)}
    assert problems(seen, event="reject", **queue, **owner) == seen["overflows"] > 0
    assert problems(seen, event="connect", **conntrack, **owner) == seen["conntrack_drops"] > 0
    assert "tracing TCP" in seen["log"] and "unseen" not in seen["log"]


def test_the_unit_counts_a_containers_full_queue_and_full_conntrack_table(deb):
    assert deb["uid"] != 0
    assert_counts_the_faults(deb, comm="python3", container_name="web")


def test_the_deb_installs_upgrades_and_leaves_nothing(deb):
    assert (deb["state_when_installed"], deb["verified"]) == ("inactive", "")
    assert re.search(r"^ +sudo cmtrace why --port 5432 --duration 30s$", deb["man"], re.M)
    assert deb["restarted_by_upgrade"]
    assert (deb["state_when_purged"], deb["left"]) == ("inactive", "")


def test_the_pod_has_only_the_manifests_privileges(image):
    status = dict(re.findall(r"(\w+):\s+(\S+)", image["status"]))
    assert int(status["CapBnd"], 16) == DAEMONSET_CAPABILITIES
    assert (status["Seccomp"], status["NoNewPrivs"]) == ("2", "1")


def test_the_pod_names_another_containers_process_and_pod(image):
    owner = {"comm": "python3", "pod": node.POD, "pod_namespace": node.POD_NAMESPACE}
    assert problems(image, event="connect", cause="no_listener", **owner) == 3
    assert_counts_the_faults(image, **owner)
    (listener,) = [each for each in image["sockets"] if each["state"] == "LISTEN"]
    assert owner.items() <= listener.items() and listener["container_name"] == "app"
    assert f"pid={listener['pid']}," in image["ss"]


def test_the_image_names_a_rule(image):
    assert image["drop"]["rule"].endswith(f"--dport {node.CLOSED_PORT} -j DROP")
