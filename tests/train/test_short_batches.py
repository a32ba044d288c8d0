"""The last, short batch shares the plan of the others, and lengths that vary resume exactly."""

import numpy as np
import pytest
from conftest import require
from oracle import difference, integers, normal

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F
from gradloom.train import feeds


def fit_and_use(device):
    require(device)
    gl.seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.25), nn.Linear(8, 3))
    data, options = (normal(21, 5), integers(0, 3, 21)), {"batch_size": 8}
    measures = {"loss": F.cross_entropy, "metrics": ["accuracy"]}
    optimizer = optim.SGD(model.parameters(), 0.1)
    history = gl.fit(model, data, optimizer=optimizer, epochs=2, **measures, **options)
    scores = gl.evaluate(model, data, **measures, **options)
    return [*history["loss"], *scores.values(), gl.predict(model, data[0], **options)]


@pytest.mark.parametrize("is_resident", [True, False])
def test_fit_evaluate_and_predict_make_one_plan_each(is_resident, monkeypatch, capsys):
    monkeypatch.setattr(feeds, "fits_on_device", lambda _: is_resident)
    expected = fit_and_use("reference")
    fit_and_use("cpu")  # which compiles the eager operations
    monkeypatch.setenv("GRADLOOM_VERBOSE", "1")
    for pair in zip(fit_and_use("cpu"), expected, strict=True):
        assert not difference(*pair, 1e-5)
    assert capsys.readouterr().err.count(" launches of ") == 3


class Pooled(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        return gl.tanh(self.layer(x)).mean(1)


def test_lengths_that_vary_resume_bit_for_bit(tmp_path):
    require("cpu")
    batches = [(normal(6, n, 4), integers(0, 3, 6)) for n in (700, 900, 1001, 830)]

    def weights(*lengths, **options):
        for steps in lengths:
            gl.seed(0)
            model = Pooled()
            optimizer = optim.SGD(model.parameters(), 0.5)
            gl.fit(
                model, batches, loss=F.cross_entropy, optimizer=optimizer, steps=steps, **options
            )
        return model.layer.weight.numpy()

    with pytest.warns(UserWarning, match="Resuming"):
        resumed = weights(2, 6, checkpoint=tmp_path / "run.safetensors")
    np.testing.assert_array_equal(resumed, weights(6))
