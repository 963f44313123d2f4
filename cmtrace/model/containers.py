"""Container ids, pod ids and units, from the names that runtimes and systemd give to cgroups."""

import re

# With systemd a container is PREFIX-ID.scope; without, a directory named by its id. The scopes of
# conmon hold the runtime's monitor, not the container.
_CONTAINER = re.compile(
    r"(?:/|/(?:docker|cri-containerd|crio|libpod|libpod-payload|nerdctl)-|:cri-containerd:)"
    r"([0-9a-f]{64})(?:\.scope)?(?=/|$)"
)
_POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})(?=[./]|$)")
_FULL_ID = re.compile(r"[0-9a-f]{64}")
_USER_MANAGER = re.compile(r"user@[0-9]+\.service")
#: The kinds of unit that have a cgroup.
UNIT_ENDINGS = (".service", ".scope", ".socket", ".mount", ".swap", ".slice")


def is_full_id(text: str) -> bool:
    return bool(_FULL_ID.fullmatch(text))


def container_ids(cgroup: str) -> list[str]:
    """Outermost first: containers can nest."""
    return _CONTAINER.findall(cgroup)


def identify(cgroup: str | None) -> tuple[str | None, str | None]:
    """The innermost container's id and its pod's uid."""
    containers, pods = container_ids(cgroup or ""), _POD.findall(cgroup or "")
    return containers[-1] if containers else None, pods[-1].replace("_", "-") if pods else None


def units(cgroup: str) -> list[str]:
    """Outermost first, with the slices. What a unit or a container has below it is its own
    business, but for a user's manager, whose units count too."""
    found = []
    for name in cgroup.split("/"):
        if name.endswith(UNIT_ENDINGS):
            found.append(name.removeprefix("_"))  # so systemd escapes a name such as cpu.service
            if not (name.endswith(".slice") or _USER_MANAGER.fullmatch(name)):
                break
        elif container_ids(f"/{name}"):
            break
    return found


def unit_of(cgroup: str) -> str | None:
    return next((name for name in reversed(units(cgroup)) if not name.endswith(".slice")), None)
