"""Run by the Python that has the distribution's BCC binding, which may be old and lack cmtrace.

Reads a request as JSON, and answers with each program's instructions in hexadecimal.
"""

import json
import sys

NO_BINDING = 3


def main() -> None:
    try:
        from bcc import BPF  # type: ignore[import-not-found]
    except ImportError:
        sys.exit(NO_BINDING)
    request = json.load(sys.stdin)
    compiled = {}
    if request["programs"]:
        module = BPF(text=request["text"], cflags=request["flags"])
        compiled = {name: module.dump_func(name).hex() for name in request["programs"]}
    print(json.dumps(compiled))


if __name__ == "__main__":
    main()
