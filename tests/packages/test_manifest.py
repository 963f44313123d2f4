"""A real kube-apiserver, in a network namespace of its own, takes deploy/daemonset.yaml."""

import json
import subprocess
from contextlib import ExitStack, closing

import pytest

from package.image import NAME
from tests.guest.project import REPOSITORY
from tests.live.actors import Namespace
from tests.live.world import eventually

pytestmark = pytest.mark.whole_matrix

MANIFEST = (REPOSITORY / "deploy/daemonset.yaml").read_text()
#: Unless a namespace says otherwise, it refuses host pids and added capabilities.
_ADMISSION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "AdmissionConfiguration",
    "plugins": [
        {
            "name": "PodSecurity",
            "configuration": {
                "apiVersion": "pod-security.admission.config.k8s.io/v1",
                "kind": "PodSecurityConfiguration",
                "defaults": {"enforce": "baseline"},
            },
        }
    ],
}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    (folder / "admission").write_text(json.dumps(_ADMISSION))
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
    apiserver = f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir={folder}
        --advertise-address=192.0.2.1 --token-auth-file={folder}/tokens
        --service-account-issuer=https://localhost --service-account-key-file={folder}/key
        --service-account-signing-key-file={folder}/key
        --admission-control-config-file={folder}/admission"""
    client = f"""kubectl --server=https://127.0.0.1:6443 --token=secret --insecure-skip-tls-verify
        --kubeconfig=/dev/null --cache-dir={folder}/cache --warnings-as-errors"""

    with ExitStack() as stack:
        namespace = stack.enter_context(closing(Namespace()))
        namespace.ip("link set lo up")
        for command in (f"etcd --data-dir={folder}/etcd", apiserver):
            log = stack.enter_context((folder / f"{command.split()[0]}.log").open("w"))
            server = stack.enter_context(namespace.popen(*command.split(), stderr=log))
            stack.callback(server.kill)

        def kubectl(*arguments, input=None):
            argv = [*client.split(), *arguments]
            return namespace.inside(
                lambda: subprocess.run(argv, input=input, capture_output=True, text=True)
            )

        eventually(lambda: kubectl("get", "--raw=/readyz").stdout == "ok", "the API server", 120)
        yield kubectl


def test_it_takes_the_manifest_and_admits_its_pod_only_in_its_namespace(kubectl):
    applied = kubectl("apply", "--validate=strict", "-f", "-", input=MANIFEST)
    assert (applied.returncode, applied.stderr) == (0, "")
    stored = json.loads(kubectl("get", "-n", "cmtrace", "daemonset/cmtrace", "-o", "json").stdout)
    pod = {"apiVersion": "v1", "kind": "Pod"} | stored["spec"]["template"]
    pod["metadata"]["name"] = "cmtrace-node1"
    assert pod["spec"]["containers"][0]["image"] == NAME

    def create_in(namespace):  # as the controllers would
        kubectl("create", "-n", namespace, "serviceaccount", "default")
        return kubectl("create", "-n", namespace, "-f", "-", input=json.dumps(pod)).stderr

    assert create_in("cmtrace") == ""
    assert "violates PodSecurity" in create_in("default")


def test_it_would_refuse_a_mistake(kubectl):
    misspelt = MANIFEST.replace("hostPID", "hostPid")
    said = kubectl("apply", "--validate=strict", "-f", "-", input=misspelt).stderr
    assert 'unknown field "spec.template.spec.hostPid"' in said
