"""Docker keeps a file for each container, and writes it again at a rename."""

import msgspec

from cmtrace.host.runtimes.files import Files, Names, names, of_kubernetes

_SNAP = "/var/snap/docker"


class _Daemon(msgspec.Struct, rename="kebab"):
    data_root: str = ""


class _Config(msgspec.Struct, rename="pascal"):
    labels: dict[str, str] | None = None


class _Container(msgspec.Struct, rename="pascal"):
    name: str
    config: _Config | None = None


def _data_roots(files: Files) -> list[str]:
    if user := files.user:
        settings, usual = f"{user.home}/.config/docker", [f"{user.home}/.local/share/docker"]
    else:
        settings, usual = "/etc/docker", ["/var/lib/docker", f"{_SNAP}/common/var-lib-docker"]
    daemon = files.json(f"{settings}/daemon.json", _Daemon)
    roots = [daemon.data_root] if daemon and daemon.data_root else usual
    # With userns-remap, all is in a folder such as 100000.100000.
    inside = [] if user else [each for each in files.entries(roots[0]) if each[0].isdigit()]
    return [*roots, *(f"{roots[0]}/{each}" for each in inside)]


def find(files: Files, container: str) -> Names | None:
    for root in _data_roots(files):
        if found := files.json(f"{root}/containers/{container}/config.v2.json", _Container):
            labels = (found.config and found.config.labels) or {}
            return of_kubernetes(labels) or names(found.name.removeprefix("/"))
    return None
