"""Files that are often given in place of a recording, and what to do about each."""

import re

_UNPACK = "it is compressed with {}: read it with `{} FILE | cmtrace -r -`"
_ADVICE = {
    rb"\x28\xb5\x2f\xfd": _UNPACK.format("zstd", "zstdcat"),
    rb"\xfd7zXZ\0": _UNPACK.format("xz", "xzcat"),
    rb"BZh[1-9]": _UNPACK.format("bzip2", "bzcat"),
    rb"\x04\x22\x4d\x18": _UNPACK.format("lz4", "lz4cat"),
    rb"PK\x03\x04": _UNPACK.format("zip", "unzip -p"),
    rb"\x1f\x8b\x08": _UNPACK.format("gzip twice", "zcat"),
    rb"\s*\[\s*[{\]]": "it is one JSON array: put each item on a line, with `jq -c '.[]' FILE`",
    rb'\s*\{\s*\n\s*"': "its JSON is pretty-printed: put each item on a line, with `jq -c . FILE`",
    rb'"?time"?[,;\t]"?event\b': "it is CSV, which cannot be read back: save `--format json`",
    rb"TIME +(HOST|PID) ": "it is text output, which cannot be read back: save `--format json`",
}
#: So many bytes are enough to tell.
START = 256


def advice(start: bytes) -> str | None:
    """What a file whose text starts with these bytes is, and the remedy."""
    return next((words for shape, words in _ADVICE.items() if re.match(shape, start)), None)
