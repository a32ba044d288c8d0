"""The progress display on a terminal, in a log and in a notebook, and a history's charts."""

import html
import io
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from gradloom import nn
from gradloom.nn.display import module_html
from gradloom.train.display import progress
from gradloom.train.display.curves import BLOCKS, Curve
from gradloom.train.history import History

SCRIPT = "<script>alert(1)</script>"


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def run(losses, **options):
    display = progress.Progress(epochs=1, steps=20 * len(losses), is_shown=True, **options)
    for loss in losses:
        display.advance(10, loss, seconds=1.0)
    return display


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    for name in ("BARS", "NOTEBOOK_BARS", "PLAIN_LINES"):
        monkeypatch.setattr(progress, f"_SECONDS_BETWEEN_{name}", 0)


def test_a_curve_keeps_true_means_however_its_values_arrive():
    values = np.random.default_rng(0).random(1000)
    curve = Curve(most_points=100)
    for part in np.split(np.arange(1000), [1, 1, 8, 99, 100, 101, 700]):
        curve.extend(part, values[part])
    runs = np.split(np.arange(1000), range(16, 1000, 16))
    np.testing.assert_allclose(curve.values, [values[run].mean() for run in runs])
    np.testing.assert_allclose(curve.steps, [run.mean() for run in runs])


@pytest.mark.parametrize("losses", [[8, 4, 2, 1], [1, 0, -1, -2]])
def test_a_terminal_s_bar_is_the_loss_curve(monkeypatch, losses):
    monkeypatch.setattr(sys, "stderr", Terminal())
    display = run(losses)
    line = sys.stderr.getvalue().split("\r")[-1]
    bar = line[1 : line.index("]")]
    heights = [BLOCKS.index(block) for block in bar.rstrip()]
    assert len(line) < 80 and len(heights) == len(bar) // 2
    assert heights == sorted(heights, reverse=True) and (heights[0], heights[-1]) == (7, 0)
    display.end_epoch({"loss": 1.0}, is_last=True)
    assert sys.stderr.getvalue().endswith(f"▁ {losses[-1]:.4f}\n")


def test_a_terminal_without_block_characters_gets_a_plain_bar(monkeypatch):
    monkeypatch.setattr(Terminal, "encoding", "cp1252")
    monkeypatch.setattr(sys, "stderr", Terminal())
    run([3, 2, 1]).end_epoch({"loss": 1.0}, is_last=True)
    assert sys.stderr.getvalue().isascii() and "[###" in sys.stderr.getvalue()


def test_a_log_gets_whole_lines_and_a_resumed_run_goes_on_counting(capsys):
    run([3, 2, 1], first_step=20).end_epoch({"loss": 1.0}, is_last=True)
    lines = capsys.readouterr().err.split("\n")
    assert lines[0] == "epoch 1/1  step 30/60  loss 3.0000"
    assert lines[2] == "epoch 1/1  step 50/60  loss 1.0000  10.0 steps/s  0:01 left"
    assert lines[3].startswith("epoch 1/1  step 50/60  loss 1.0000  0:") and lines[4:] == [""]


def test_a_notebook_gets_one_output_that_is_updated(monkeypatch, capsys):
    shells = pytest.importorskip("IPython.core.interactiveshell")
    shell, published = shells.InteractiveShell.instance(), []
    try:
        monkeypatch.setattr(shell, "kernel", object(), raising=False)
        monkeypatch.setattr(shell.display_pub, "publish", lambda **x: published.append(x))
        run([3, 2, 1]).end_epoch({SCRIPT: 1.0}, is_last=True)
    finally:
        shells.InteractiveShell.clear_instance()
    assert len({message["transient"]["display_id"] for message in published}) == 1
    assert all(message["update"] for message in published[1:])
    assert '<progress value="0.5000"' in published[3]["data"]["text/html"]
    last = published[-1]["data"]
    assert "<polyline" in last["text/html"] and "<script" not in last["text/html"]
    assert SCRIPT in last["text/plain"] and capsys.readouterr().err == ""


def test_a_history_is_a_dict_that_draws_each_measure_with_its_validation():
    values = {"loss": [3, 2, 1], SCRIPT: [0.5], "val_loss": [3, float("nan"), 2]}
    history = History(values)
    assert history == values and History()._repr_html_() is None
    losses, metric = ElementTree.fromstring(history._repr_html_())
    training, validation = (line.get("points").split() for line in losses.findall("{*}polyline"))
    heights = [float(point.split(",")[1]) for point in training]
    assert heights[0] < heights[1] < heights[2]  # SVG counts downwards
    assert validation[0] == training[0] and len(set(validation)) == 2
    assert f"{SCRIPT} 0.5" in metric.itertext()


def test_a_model_is_drawn_as_a_tree_with_its_parameters():
    model = nn.Sequential(nn.Linear(40, 30).requires_grad_(False), nn.Sequential(nn.ReLU()))
    model[1].parts = {SCRIPT: nn.Linear(2, 1)}
    drawn = module_html(model)
    words = " ".join(html.unescape(re.sub("<.*?>", " ", drawn)).split())
    assert words.startswith("Sequential 1,233 parameters 0: Linear in_features=40")
    assert "1,230 frozen 1: Sequential 3 parameters" in words and f"{SCRIPT}: Linear" in words
    assert drawn.count("<details") == 2 and "<script" not in drawn


def test_a_terminal_gets_a_bar_with_loss_speed_and_time_left(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    bar = progress.Progress(epochs=2, steps=400, is_shown=True)
    bar.advance(1, loss=2.0, seconds=30.0)  # compilation, which says nothing about the speed
    bar.advance(99, loss=0.5, seconds=33.0)
    line = sys.stderr.getvalue().split("\r")[-1]
    assert line.endswith("] epoch 1/2  step 100/400  loss 0.5000  3.0 steps/s  1:40 left")
    bar.clear()
    assert sys.stderr.getvalue().endswith("\r" + " " * len(line) + "\r")
