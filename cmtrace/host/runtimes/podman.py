"""Podman and CRI-O share a library for storage, which lists the containers with their names."""

from string import Template

import msgspec

from cmtrace.host.runtimes.files import Bundle, Files, Names, names, of_kubernetes

_DRIVERS = ("overlay", "vfs", "btrfs", "zfs")
#: The second has those that are removed as they stop.
_LISTS = ("containers.json", "volatile-containers.json")
_SETTINGS = "/etc/containers/storage.conf"


class _Stored(msgspec.Struct):
    id: str
    names: list[str] | None = None


class _Storage(msgspec.Struct):
    graphroot: str = ""
    runroot: str = ""
    rootless_storage_path: str = ""


class _Settings(msgspec.Struct):
    storage: _Storage


def _storage(files: Files, path: str) -> _Storage:
    return settings.storage if (settings := files.toml(path, _Settings)) else _Storage()


def _stores(files: Files, roots_files: Files) -> list[str]:
    """The lasting one, and the one under /run."""
    roots = _storage(roots_files, _SETTINGS)
    if not (user := files.user):
        return [
            roots.graphroot or "/var/lib/containers/storage",
            roots.runroot or "/run/containers/storage",
        ]
    lasting = (
        _storage(files, f"{user.home}/.config/containers/storage.conf").graphroot
        or roots.rootless_storage_path
        or "$HOME/.local/share/containers/storage"
    )
    return [
        Template(lasting).safe_substitute(HOME=user.home, USER=user.name, UID=user.uid),
        f"/run/user/{user.uid}/containers",
    ]


def _listed_name(files: Files, folders: list[str], container: str) -> str | None:
    for path in (f"{folder}/{name}" for folder in folders for name in _LISTS):
        for stored in files.json(path, list[_Stored]) or ():
            if stored.id == container and stored.names:
                return stored.names[0]
    return None


def find(files: Files, roots_files: Files, container: str) -> Names | None:
    stores = _stores(files, roots_files)
    folders = [f"{store}/{driver}-containers" for store in stores for driver in _DRIVERS]
    bundles = (files.json(f"{each}/{container}/userdata/config.json", Bundle) for each in folders)
    annotations = next(filter(None, bundles), Bundle()).annotations
    if in_pod := of_kubernetes(annotations):
        return in_pod
    name = _listed_name(files, folders, container)
    # CRI-O's own name for a container is not the one that its user knows.
    if not name or (name.startswith("k8s_") and not annotations):
        return None
    return names(name, sandbox=annotations.get("io.kubernetes.cri-o.ContainerType") == "sandbox")
