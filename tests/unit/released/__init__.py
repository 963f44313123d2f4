"""What each release promised, as describe.py found it. Never change the JSON files."""

import json
from pathlib import Path

import pytest

RELEASES = {
    path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")
}
each_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
