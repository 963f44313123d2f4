"""The bundled Python runs this first. It undoes what the launcher did for ld.so's sake."""

import os
import sys

_HIDDEN = b"CMTRACE_HIDDEN_"

os.environb.update(
    {
        name.removeprefix(_HIDDEN): os.environb.pop(name)
        for name in list(os.environb)
        if name.startswith(_HIDDEN)
    }
)

if sys.prefix.startswith("/proc/"):  # the bundle is in memory, as /proc/PID/fd/N/DIGEST
    _, _, _pid, _, _fd, _ = sys.prefix.split("/")
    if _pid == os.readlink("/proc/self"):  # noqa: PTH115 (pathlib is slow to import)
        os.set_inheritable(int(_fd), False)
