"""The installed command."""

import json
import subprocess
import sys
from pathlib import Path

CMTRACE = str(Path(sys.executable).with_name("cmtrace"))


def cmtrace(*arguments, status=0, prefix=(), **options):
    argv = [*prefix, CMTRACE, *map(str, arguments)]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def hiding(script):
    """A prefix that runs the script first, with mounts of its own."""
    return ["unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"]


def findings(**options):
    """The rows of `doctor`, by name."""
    return {finding["check"].strip(): finding for finding in rows("doctor", **options)}


def rows(*arguments, **options):
    lines = cmtrace(arguments[0], "--format", "json", *arguments[1:], **options).stdout.splitlines()
    return [json.loads(line) for line in lines]
