"""Container and pod ids, from the cgroup names of Docker, containerd, CRI-O and Podman."""

import re

# With systemd a container is PREFIX-ID.scope; without, a directory named by its id. The scopes of
# conmon hold the runtime's monitor, not the container.
_CONTAINER = re.compile(
    r"(?:/|/(?:docker|cri-containerd|crio|libpod|libpod-payload|nerdctl)-|:cri-containerd:)"
    r"([0-9a-f]{64})(?:\.scope)?(?=/|$)"
)
_POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})(?=[./]|$)")


def container_ids(cgroup: str) -> list[str]:
    """Outermost first: containers can nest."""
    return _CONTAINER.findall(cgroup)


def identify(cgroup: str | None) -> tuple[str | None, str | None]:
    """The innermost container's id and its pod's uid."""
    containers, pods = container_ids(cgroup or ""), _POD.findall(cgroup or "")
    return containers[-1] if containers else None, pods[-1].replace("_", "-") if pods else None
