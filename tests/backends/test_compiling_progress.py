"""What a terminal shows while kernels are compiled."""

import os
import re
import sys
import time

import hardware
import pytest
from oracle import normal

from gradloom.backends import optimiser, progress


@pytest.fixture
def shown_while_compiling(monkeypatch, tmp_path):
    """A function that compiles two kernels slowly, and returns what reached the stream."""
    device, machine_code = hardware.cpu(1), optimiser.machine_code
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path))
    monkeypatch.setattr(progress, "_line", progress._Line())
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_DRAWS", 0.05)
    monkeypatch.setattr(optimiser, "machine_code", lambda *x: time.sleep(0.2) or machine_code(*x))

    def run(open_ends, patience):
        reading, writing = open_ends()
        monkeypatch.setattr(progress, "_SECONDS_BEFORE_SHOWING", patience)
        with open(writing, "w") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            hardware.results_on(device, lambda x, y: [x + 1, y * 2], normal(3), normal(5))
            print(end="$", file=stream, flush=True)
            shown = ""
            while not shown.endswith("$"):
                shown += os.read(reading, 2**16).decode()
        os.close(reading)
        return shown[:-1]

    return run


pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals.")


def test_a_long_wait_is_shown_and_then_erased(shown_while_compiling):
    shown = shown_while_compiling(os.openpty, patience=0)
    assert "Compiling: 0 of 2 kernels" in shown and "Compiling: 1 of 2 kernels" in shown
    assert re.search(r"\r {79}\r$", shown) and "\n" not in shown


def test_a_short_wait_shows_nothing(shown_while_compiling):
    assert shown_while_compiling(os.openpty, patience=60) == ""


def test_a_log_gets_nothing(shown_while_compiling):
    assert shown_while_compiling(os.pipe, patience=0) == ""
