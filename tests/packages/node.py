"""Runs in the `node` guest, under systemd: node.py deb|image. It leaves what it saw in results/.

The guest has the standard library alone.
"""

import json
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

PATIENCE_S = 300
POD, POD_NAMESPACE, POD_UID = "web-7d4b9", "shop", "0d5e3f1a-7c44-4b6e-9a10-2f8e6b1c9d07"
QUEUE_PORT, CONNTRACK_PORT, CLOSED_PORT = 8080, 8081, 5432
#: Of a listener that never accepts.
LISTENER = """
import socket, time
listener = socket.create_server(("127.0.0.1", {port}), backlog={backlog})
print(flush=True)
time.sleep(3600)
"""
#: Each is closed before its SYN is sent again, so the kernel's counters count requests.
CLIENTS = """
import socket
held = []
for _ in range({count}):
    try:
        held.append(socket.create_connection(("127.0.0.1", {port}), 0.3))
    except OSError:
        pass
"""
seen = {}


def sh(command, check=True):
    print("+", command, flush=True)
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, text=True, check=check)
    return done.stdout.strip()


def eventually(function):
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(OSError):
            if result := function():
                return result
        time.sleep(1)
    return None


def page_with(address, *patterns):
    """The metrics once each pattern is in them, or as they are in the end."""

    def fetch():
        return urllib.request.urlopen(f"http://{address}:9747/metrics").read().decode()

    def ready():
        page = fetch()
        return all(re.search(each, page) for each in patterns) and page

    return eventually(ready) or fetch()


def container(name, *options):
    """It has the guest's own programs, and runs them as nobody."""
    mounts = "--tmpfs /tmp -v /usr:/usr:ro --rootfs /srv/root"
    sh("mkdir -p /srv/root/usr && cp -a /bin /lib /lib64 /srv/root")
    common = f"--name {name} --network none --user 65534 {' '.join(options)}"
    return sh(f"podman run -d {common} {mounts} sleep 3600")


def python_in(name, program):
    return ["podman", "exec", name, "python3", "-c", program]


def listen_in(name, port, backlog):
    program = LISTENER.format(port=port, backlog=backlog)
    # It outlives this script, so it must not hold the guest's output open.
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    assert subprocess.Popen(python_in(name, program), **pipe).stdout.readline() == b"\n"


def connect_in(name, port, count):
    subprocess.run(python_in(name, CLIENTS.format(port=port, count=count)), check=True)


def pid_of(name):
    return sh(f"podman inspect --format '{{{{.State.Pid}}}}' {name}")


def in_network_of(name):
    return f"nsenter --net --target {pid_of(name)}"


def provoke(name):
    """Overflows a queue and then conntrack's table. Notes the kernel's own counts of each."""
    pid = pid_of(name)
    connect_in(name, QUEUE_PORT, 6)
    names, values = Path(f"/proc/{pid}/net/netstat").read_text().splitlines()[:2]
    seen["overflows"] = int(values.split()[names.split().index("ListenOverflows")])

    # A namespace tracks connections once a rule asks for their state.
    sh(f"{in_network_of(name)} iptables-nft -A INPUT -m conntrack --ctstate INVALID")
    limit = Path("/proc/sys/net/netfilter/nf_conntrack_max")
    before = limit.read_text()
    limit.write_text("4")
    connect_in(name, CONNTRACK_PORT, 7)
    limit.write_text(before)
    names, values = Path(f"/proc/{pid}/net/stat/nf_conntrack").read_text().splitlines()
    seen["conntrack_drops"] = int(values.split()[names.split().index("drop")], 16)


def start_workload(name):
    """Before the tracer, as on a host that is in service."""
    sh("modprobe nf_conntrack")
    listen_in(name, QUEUE_PORT, 1)
    listen_in(name, CONNTRACK_PORT, 64)


def faults_counted():
    counts = {"accept_queue_full": seen["overflows"], "conntrack_full": seen["conntrack_drops"]}
    for cause, count in counts.items():
        yield rf'cmtrace_problems_total{{cause="{cause}",.*event="connect".*}} {count}\.0'


def deb():
    container("web")
    start_workload("web")
    sh("dpkg -i dist/*.deb")
    seen["state_when_installed"] = sh("systemctl is-active cmtrace", check=False)
    seen["verified"] = sh(
        "dpkg --verify cmtrace; systemd-analyze verify --man=no cmtrace.service 2>&1"
    )
    seen["man"] = sh("MANWIDTH=100 man cmtrace-why")

    sh("systemctl enable --now cmtrace")
    page_with("127.0.0.1", "cmtrace_info")
    provoke("web")
    seen["page"] = page_with("127.0.0.1", *faults_counted())
    main_pid = "systemctl show --value -p MainPID cmtrace"
    seen["uid"] = Path(f"/proc/{(first := sh(main_pid))}").stat().st_uid
    seen["log"] = sh("journalctl -o cat -t cmtrace")

    sh("dpkg -i dist/*.deb")
    seen["restarted_by_upgrade"] = sh(main_pid) not in (first, "0")
    sh("dpkg --purge cmtrace")
    seen["state_when_purged"] = sh("systemctl is-active cmtrace", check=False)
    seen["left"] = sh("find /etc /usr /var/cache -xdev -name '*cmtrace*'")


def image():
    # As kubelet lays a pod out: its cgroup, and the link to its log.
    parent = f"--cgroup-parent kubepods-besteffort-pod{POD_UID.replace('-', '_')}.slice"
    victim = container("k8s_app", parent)
    sh("mkdir -p /var/log/containers")
    Path(f"/var/log/containers/{POD}_{POD_NAMESPACE}_app-{victim}.log").symlink_to("0.log")
    start_workload("k8s_app")

    sh("podman load -i dist/*.oci.tar")
    sh("podman kube play deploy/daemonset.yaml")
    tracer = "cmtrace-pod-cmtrace"
    (about,) = json.loads(sh(f"podman inspect {tracer}"))
    seen["status"] = Path(f"/proc/{about['State']['Pid']}/status").read_text()
    (network,) = about["NetworkSettings"]["Networks"].values()
    address = network["IPAddress"]
    try:
        page_with(address, "cmtrace_info")
        connect_in("k8s_app", CLOSED_PORT, 3)
        provoke("k8s_app")
        seen["page"] = page_with(address, *faults_counted())
    finally:
        seen["log"] = sh(f"podman logs {tracer} 2>&1")
    listing = sh(f"podman exec {tracer} cmtrace sockets --json --port {QUEUE_PORT}")
    seen["sockets"] = [json.loads(line) for line in listing.splitlines()]
    seen["ss"] = sh(f"{in_network_of('k8s_app')} ss -Hltnp sport = {QUEUE_PORT}")
    sh("podman kube down deploy/daemonset.yaml")
    seen["drop"] = drop_by_rule("k8s_app", about["ImageName"])


def drop_by_rule(name, image):
    """Traced from the image as the manual says."""
    sh(f"{in_network_of(name)} iptables-nft -A INPUT -p tcp --dport {CLOSED_PORT} -j DROP")
    command = "podman run --rm --privileged --pid=host --cgroupns=host --network=none"
    command += f" {image} --json --events reject --port {CLOSED_PORT} --count 1"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    tracer = subprocess.Popen(command.split(), text=True, **pipes)
    next(line for line in tracer.stderr if "tracing TCP" in line)
    connect_in(name, CLOSED_PORT, 1)
    return json.loads(tracer.communicate(timeout=PATIENCE_S)[0])


if __name__ == "__main__":
    try:
        {"deb": deb, "image": image}[sys.argv[1]]()
    finally:
        print(seen.get("log"))
        Path("results/seen.json").write_text(json.dumps(seen))
