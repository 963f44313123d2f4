"""Finds the statuses of RDMA completions in what people type and paste, once it is normalised."""

import re

from cmtrace.rdma.completions import STATUSES

_NAMES = {status.name.lower(): number for number, status in STATUSES.items()}
_WORDS = {status.text.lower(): number for number, status in STATUSES.items()} | {
    # The kernel's, where they differ from libibverbs'.
    "wr flushed": 5,
    "memory bind operation error": 6,
    "operation aborted": 16,
    # Those of UCX and Open MPI.
    "transport retry count exceeded": 12,
    "retry exceeded error": 12,
    "rnr retry count exceeded": 13,
    "receive-no-ready retry count exceeded": 13,
    "receiver not ready": 13,
    "receiver not ready retry exceeded error": 13,
    "rnr": 13,
}
#: Only RDMA's programs say these.
_SURE_WORDS = r"transport retry|rnr retry|receive-no-ready|flushed|ready retry"
#: Any program says these, and RDMA's say them of other things than completions too.
_VAGUE_WORDS = r"success|(fatal|general|aborted|tm) error|operation aborted|rnr"
_VAGUE_NAMES = ("success", "fatal_err", "general_err", "tm_err")
_OF_RDMA = (
    r"rdma|infiniband|\b(roce|ibv?_|mlx\d|rxe\d|nccl|ucx|isert?\b|rtrs|openib|cqe?\b|qp\b|wr_id)"
    r"|\bsynd|\bvend(or)?.err|\bcompletion (with )?error"
)
_ASKED = r"(?:failed )?(?:(?:(?:ibv?.)?wc|(?:work )?completion|status)[ ._=:-]*)+(\d{1,2})"
_STATUS = r"(?<!exit )(?<!exited with )(?<!vendor )status(?: number)?[ =:]+(\d{1,2})\b"
#: A word of RDMA in the line is not enough: rejects, events and exits have a "status" too.
_NUMBERED = (
    r"\bgot completion (?:from peer \S+ )?with (?:error|status)[ =](\d{1,2})\b",
    rf"\b(?:(?:ibv?_)?wc|cq|work completion)(?:[ ._]|->)[a-z ]{{0,30}}{_STATUS}",
    rf"{_STATUS}.{{0,50}}?\b(?:wr_id|syndrom|vendor.err)",
)


def asked_for(message: str) -> list[int]:
    """The status, if the message is nothing else: "wc 12", a name, or its words."""
    if match := re.fullmatch(_ASKED, message):
        return [int(match[1])] if int(match[1]) in STATUSES else []
    # Other bare numbers are far likelier to be errnos.
    if message in ("12", "13"):
        return [int(message)]
    name = re.sub(r"^(ibv?_)?wc_", "", re.sub(r"[ -]", "_", message))
    number = _NAMES.get(name, _WORDS.get(message))
    return [] if number is None else [number]


def found_in(message: str) -> list[int]:
    """The failures in some lines of a log, in their order, as the first explains the rest."""
    # UCX may leave the last word out, as in "Local protection on mlx5_0:1/IB (synd 0x4".
    message = re.sub(r"(?<! error)( on \S+)? \(synd ", " error (synd ", message)
    found = [*_by_name(message), *_by_words(message)]
    for pattern in _NUMBERED:
        found += [(match.start(), int(match[1])) for match in re.finditer(pattern, message)]
    return list(dict.fromkeys(n for _, n in sorted(found) if n and n in STATUSES))


def _by_name(message: str) -> list[tuple[int, int]]:
    return [
        (match.start(), _NAMES[match[2]])
        for match in re.finditer(rf"\b(ibv?_wc_)?({'|'.join(_NAMES)})\b", message)
        if match[1] or match[2] not in _VAGUE_NAMES
    ]


def _by_words(message: str) -> list[tuple[int, int]]:
    of_rdma = re.search(_OF_RDMA, message)
    longest_first = "|".join(sorted(_WORDS, key=len, reverse=True))
    found = []
    for match in re.finditer(rf"\b({longest_first})\b(?: \((\d\d?)\))?", message):
        words, number = match[1], _WORDS[match[1]]
        exact = match[2] == str(number) or not re.fullmatch(_VAGUE_WORDS, words)
        if re.search(_SURE_WORDS, words) or (of_rdma and exact):
            found.append((match.start(), number))
    return found
