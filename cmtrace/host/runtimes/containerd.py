"""containerd keeps a bundle for each running container, whose annotations have the names."""

from collections.abc import Iterator

import msgspec

from cmtrace.host.runtimes.files import Bundle, Files, Names, names
from cmtrace.model.containers import is_full_id

_STATES = (
    "/run/containerd",
    "/run/k3s/containerd",
    "/run/k0s/containerd",
    "/var/snap/microk8s/common/run/containerd",
)
_NERDCTL = "/var/lib/nerdctl"


class _Settings(msgspec.Struct):
    state: str = ""


def _namespaces(files: Files) -> Iterator[tuple[str, str]]:
    """Each of containerd's namespaces, with the folder of its bundles."""
    chosen = (files.toml("/etc/containerd/config.toml", _Settings) or _Settings()).state
    for state in dict.fromkeys(filter(None, (chosen, *_STATES))):
        tasks = f"{state}/io.containerd.runtime.v2.task"
        yield from ((namespace, f"{tasks}/{namespace}") for namespace in files.entries(tasks))


def _nerdctl_name(files: Files, namespace: str, container: str, at_start: str) -> str:
    """A rename leaves the bundle alone, and moves a file that holds the id."""
    for folder in (f"{_NERDCTL}/{each}/names/{namespace}" for each in files.entries(_NERDCTL)):
        for name in sorted(files.entries(folder), key=lambda name: name != at_start):
            if files.text(f"{folder}/{name}").strip() == container:
                return name
    return at_start


def find(files: Files, container: str) -> Names | None:
    for namespace, folder in _namespaces(files):
        if not (bundle := files.json(f"{folder}/{container}/config.json", Bundle)):
            continue
        if name := bundle.annotations.get("nerdctl/name"):
            return names(_nerdctl_name(files, namespace, container, name))
        keys = ("container-name", "sandbox-name", "sandbox-namespace", "container-type")
        name, pod, pod_namespace, kind = (
            bundle.annotations.get(f"io.kubernetes.cri.{key}") for key in keys
        )
        if kind:
            return names(name, pod, pod_namespace, kind == "sandbox")
        return None if is_full_id(container) else names(container)
    return None


def chosen_ids(files: Files) -> dict[str, str]:
    """With ctr the user chooses the id, so no cgroup's name shows that it is a container's. This
    gives those ids: by the cgroup's path, or under systemd by the name of its scope."""
    found = {}
    for _, folder in _namespaces(files):
        for container in files.entries(folder):
            if is_full_id(container) or not names(container).container_name:
                continue
            bundle = files.json(f"{folder}/{container}/config.json", Bundle)
            match (bundle.linux.cgroups_path if bundle and bundle.linux else "").split(":"):
                case [_, prefix, name]:
                    found[f"{prefix}-{name}.scope".removeprefix("-")] = container
                case [path] if path.startswith("/") and path.strip("/"):
                    found[path.rstrip("/")] = container
    return found
