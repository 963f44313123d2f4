import os
import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.native


def test_the_python_page_prints_what_it_says(net, tmp_path):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    blocks = re.findall(r"^```(python)?\n(.*?)^```\n", page, re.DOTALL | re.MULTILINE)
    code, printed = ("".join(text for kind, text in blocks if kind == k) for k in ("python", ""))
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
    assert net.near.run("env", "-C", tmp_path, path, sys.executable, "-c", code) == printed != ""
