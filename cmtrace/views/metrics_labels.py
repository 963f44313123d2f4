"""Which fields `serve --by` takes, and how their values become labels."""

from cmtrace.errors import BadValue
from cmtrace.model import values
from cmtrace.model.text import printable, shortened
from cmtrace.views.tables import GROUPABLE, SUMMABLE

#: In place of a value for which there was no room.
OTHER = "other"
Labels = tuple[str, ...]
_EVER_NEW = frozenset({"time", "conn", "flow", "detail", "private_data", *SUMMABLE})
LABELS = tuple(field for field in GROUPABLE if field not in _EVER_NEW)


def parse_label(text: str) -> str:
    if text in _EVER_NEW:
        raise BadValue(
            f"{text!r} differs from one event to the next, so it cannot be a label: "
            f"leave it out, or use `cmtrace summary --by {text}`"
        )
    return values.choice(text, LABELS, "a field")


def label(value: object) -> str:
    """Any process can choose its name, so that must not break the page, or pass for `other`."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return repr(OTHER) if value == OTHER else shortened(printable(str(value)))
