"""Run by the Python that has the distribution's BCC binding, which may be old and lack cmtrace.

Reads a request as JSON, and answers with each program's instructions in hexadecimal.
"""

import json
import sys

NO_BINDING = 3


def compile_programs(request: str) -> "dict[str, str]":
    from bcc import BPF  # type: ignore[import-not-found]

    asked = json.loads(request)
    if not asked["programs"]:
        return {}
    module = BPF(text=asked["text"], cflags=asked["flags"])
    return {name: module.dump_func(name).hex() for name in asked["programs"]}


if __name__ == "__main__":
    try:
        print(json.dumps(compile_programs(sys.stdin.read())))
    except ImportError:
        sys.exit(NO_BINDING)
