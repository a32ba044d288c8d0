"""CI runs neither the stand-ins nor new installs, so it checks that the tests they name exist."""

import re
from pathlib import Path

from test_packaging import FIRST_USE, TESTS_OF_LIBRARIES

ROOT = Path(__file__).parents[2]


def test_every_named_test_exists():
    named = (ROOT / "tests/stand_ins/sample.txt").read_text("utf-8").split()
    named += re.findall(r"tests/\S+\.py\S*", (ROOT / "Makefile").read_text("utf-8"))
    named += [f"tests/{name}" for name in [FIRST_USE, *TESTS_OF_LIBRARIES]]
    for entry in named:
        file, _, function = entry.partition("::")
        assert f"def {function}(" in (ROOT / file).read_text("utf-8") or not function, entry
