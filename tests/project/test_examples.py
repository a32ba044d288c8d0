"""Every program in examples/ runs as it stands on `cpu`, and learns."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import require
from sample_data import FASHION_MNIST
from sample_data import require as require_data

EXAMPLES = Path(__file__).parents[2] / "examples"


def kept_its_body(run):
    pairs = zip(run.old_model.parameters()[:-2], run.new_model.parameters()[:-2], strict=True)
    return all(np.array_equal(old, new) for old, new in pairs)


# What each program's variables must show at its end.
HAS_LEARNED = {
    "autoencoder": lambda run: run.error < run.error_of_mean / 3,
    "cnn": lambda run: run.accuracy > 0.85,
    "custom_layer": lambda run: run.accuracy > 0.95 and run.changed > 0,
    "diffusion": lambda run: run.near > 0.9 and run.emptiest > 0.12,
    "fine_tune_hub_model": lambda run: run.accuracy > 0.8,
    "gan": lambda run: run.near > 0.85 and run.emptiest > 0.06,
    "text_rnn": lambda run: (
        run.loss < run.loss_of_frequencies * 0.6 and " the " in "".join(run.written)
    ),
    "transfer_learning": lambda run: run.results["accuracy"] > 0.85 and kept_its_body(run),
    "xor": lambda run: np.allclose(run.answers, [0, 1, 1, 0], atol=0.05),
}


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.long] * ("hub" in path.stem))
        for path in sorted(EXAMPLES.glob("*.py"))
    ],
)
def test_an_example_learns(path, tmp_path, monkeypatch):
    assert path.name in (EXAMPLES / "README.md").read_text("utf-8")
    require("cpu")
    if "fashion_mnist" in path.read_text("utf-8"):
        require_data(FASHION_MNIST)
    monkeypatch.chdir(tmp_path)
    variables = runpy.run_path(str(path), run_name="__main__")
    assert HAS_LEARNED[path.stem](SimpleNamespace(**variables))
