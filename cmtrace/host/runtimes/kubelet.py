"""The names of kubelet's logs, which are the same whatever the runtime."""

from cmtrace.host.runtimes.files import Files, Names, names


def find(files: Files, container: str, pod_uid: str) -> Names | None:
    """No name in Kubernetes has an underscore."""
    ending = f"-{container}.log"
    for link in files.entries("/var/log/containers"):
        if link.endswith(ending) and link.count("_") == 2:
            pod, namespace, name = link.removesuffix(ending).split("_")
            return names(name, pod, namespace)
    for folder in files.entries("/var/log/pods"):
        if folder.endswith(f"_{pod_uid}") and folder.count("_") == 2:
            namespace, pod, _ = folder.split("_")
            return names(None, pod, namespace)
    return None
