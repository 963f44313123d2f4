"""The keys in what a terminal has sent."""

import re

_KEY = re.compile(r"\x1b(?:\[[0-9;]*|O)[@-~]|.", re.DOTALL)
_NAMES = {"\x1b": "esc", "\r": "enter", "\n": "enter", " ": "space"}
#: By what follows ESC [ or ESC O.
_SEQUENCES = {"A": "up", "B": "down", "C": "right", "D": "left", "5~": "page up", "6~": "page down"}
_SEQUENCES |= dict.fromkeys(("H", "1~"), "home") | dict.fromkeys(("F", "4~"), "end")


def parse_keys(typed: bytes) -> list[str]:
    """A letter is given in lower case, and any other key by its name."""
    return [
        _SEQUENCES.get(key[2:], "unknown") if len(key) > 1 else _NAMES.get(key, key.lower())
        for key in _KEY.findall(typed.decode(errors="ignore"))
    ]


def moved(position: int, key: str, page: int, last: int) -> int | None:
    """Where the key leads in a list. None if it is not one that moves."""
    steps = {"up": -1, "k": -1, "down": 1, "j": 1, "page up": -page, "page down": page}
    steps |= {"home": -position, "end": last}
    return max(min(position + steps[key], last), 0) if key in steps else None
