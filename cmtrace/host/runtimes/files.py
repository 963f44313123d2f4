"""What the runtimes' readers share: a way to the files, and the names that they give."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from cmtrace.host import untrusted

#: The longest that Kubernetes allows.
MAX_NAME = 253
_MOST_KEPT = 4096


class Names(NamedTuple):
    container_name: str | None = None
    pod: str | None = None
    pod_namespace: str | None = None
    #: It only holds a pod's namespaces.
    is_sandbox: bool = False


def names(
    container: str | None,
    pod: str | None = None,
    namespace: str | None = None,
    sandbox: bool = False,
) -> Names:
    """No runtime allows a name that is left out here, so it could only be a forgery."""

    def sound(name: str | None) -> str | None:
        fits = name and len(name) <= MAX_NAME and re.fullmatch(r"\w[\w.-]*", name, re.ASCII)
        return name if fits else None

    return Names(sound(container), sound(pod), sound(namespace), sandbox)


def of_kubernetes(labels: Mapping[str, str]) -> Names | None:
    """From the labels that kubelet gives, which Docker keeps and CRI-O makes annotations of."""
    if not (pod := labels.get("io.kubernetes.pod.name")):
        return None
    name, namespace = (
        labels.get(f"io.kubernetes.{n}") for n in ("container.name", "pod.namespace")
    )
    sandbox = name in (None, "POD")
    return names(None if sandbox else name, pod, namespace, sandbox)


class _Linux(msgspec.Struct, rename="camel"):
    cgroups_path: str = ""


class Bundle(msgspec.Struct):
    """The config.json from which runc or crun starts a container."""

    annotations: dict[str, str] = {}
    linux: _Linux | None = None


class User(NamedTuple):
    uid: int
    name: str
    home: str


class Files:
    """Those of root's runtimes, or of one user's. Each is parsed again only if it has changed."""

    def __init__(self, root: str = "", user: User | None = None) -> None:
        """`root` comes before every path."""
        self.user, self._root = user, root
        self._owner = user.uid if user else None
        self._parsed: dict[str, tuple[object, Any]] = {}

    def json[T](self, path: str, shape: type[T]) -> T | None:
        return self._kept(path, lambda full: untrusted.read_json(full, shape, self._owner))

    def text(self, path: str) -> str:
        raw = self._kept(path, lambda full: untrusted.read(full, self._owner))
        return raw.decode(errors="replace") if raw else ""

    def toml[T](self, path: str, shape: type[T]) -> T | None:
        return self._kept(path, lambda full: untrusted.read_toml(full, shape, self._owner))

    def entries(self, folder: str) -> list[str]:
        return untrusted.entries(self._root + folder)

    def _kept[T](self, path: str, parse: Callable[[str], T]) -> T | None:
        if not (version := untrusted.version(self._root + path)):
            self._parsed.pop(path, None)
            return None
        if self._parsed.get(path, (None,))[0] != version:
            # A user's files may all be huge, and a runtime needs few of them.
            if len(self._parsed) >= (8 if self.user else _MOST_KEPT):
                self._parsed.clear()
            self._parsed[path] = version, parse(self._root + path)
        parsed: T = self._parsed[path][1]
        return parsed
