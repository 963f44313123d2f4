"""The kernel's NVMe target over RDMA, and its host's controllers."""

import os
from contextlib import contextmanager
from pathlib import Path

from tests.rdma.fabric import shell

SUBSYSTEM = "nqn.2024-01.org.example:cmtrace"
HOST = "nqn.2024-01.org.example:host"
_HOST_ID = "00000000-0000-4000-8000-000000000001"
_CONFIG = "/sys/kernel/config/nvmet"
_DISK = "/tmp/nvme-disk"


@contextmanager
def nvme_target(address, port, any_host=True):
    """With one namespace. Gives the subsystem's NQN."""
    shell(f"""
        [ -d {_CONFIG} ] || mount -t configfs none /sys/kernel/config
        truncate -s 4M {_DISK}
        cd {_CONFIG}
        mkdir subsystems/{SUBSYSTEM} subsystems/{SUBSYSTEM}/namespaces/1 ports/1
        cd subsystems/{SUBSYSTEM}
        echo {int(any_host)} > attr_allow_any_host
        cd namespaces/1
        echo -n {_DISK} > device_path; echo 1 > buffered_io; echo 1 > enable
        cd {_CONFIG}/ports/1
        echo rdma > addr_trtype; echo ipv{6 if ":" in address else 4} > addr_adrfam
        echo {address} > addr_traddr; echo {port} > addr_trsvcid
        ln -s {_CONFIG}/subsystems/{SUBSYSTEM} subsystems/
    """)
    try:
        yield SUBSYSTEM
    finally:
        shell(f"""
            for each in /sys/class/nvme/*/delete_controller; do
                [ ! -e $each ] || echo 1 > $each
            done
            cd {_CONFIG}
            rm -f ports/1/subsystems/* {_DISK}
            rmdir ports/1 subsystems/{SUBSYSTEM}/namespaces/1 subsystems/{SUBSYSTEM}
        """)


def command(verb, address, port, *more):
    """Of nvme-cli: `connect` or `discover`."""
    target = ["-t", "rdma", "-a", address, "-s", str(port)]
    return ["nvme", verb, *target, "--hostnqn", HOST, "--hostid", _HOST_ID, *more]


def connect(address, port, nqn=SUBSYSTEM, **options):
    """Gives the controller's folder."""
    options |= {"transport": "rdma", "traddr": address, "trsvcid": port, "nqn": nqn}
    options |= {"hostnqn": HOST, "hostid": _HOST_ID}
    fabrics = os.open("/dev/nvme-fabrics", os.O_RDWR)
    try:
        os.write(fabrics, ",".join(f"{name}={value}" for name, value in options.items()).encode())
        number = os.read(fabrics, 100).decode().split(",")[0].removeprefix("instance=")
        return Path(f"/sys/class/nvme/nvme{number}")
    finally:
        os.close(fabrics)
