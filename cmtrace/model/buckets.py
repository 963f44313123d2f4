"""The histogram buckets that the kernel and the views share: bucket_of in bpf/tcp/output.h.

Every round decimal is a bucket's edge, and no bucket is wider than a sixth of its start.
"""


def _scale(ns: int) -> int:
    return int(10 ** max(len(str(ns)) - 2, 0))


def bucket_of(ns: int) -> int:
    """The start of the bucket: two digits, and from 30 up a multiple of five."""
    ns = max(ns, 0)  # only a damaged recording has less
    scale = _scale(ns)
    digits = ns // scale
    return (digits if digits < 30 else digits // 5 * 5) * scale


def bucket_end(start_ns: int) -> int:
    """The start of the next bucket."""
    scale = _scale(start_ns)
    return start_ns + (scale if start_ns // scale < 30 else 5 * scale)
