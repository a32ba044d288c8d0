"""Batches that are dicts, and models that return their own loss."""

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F

IDS = (np.arange(24)[:, None] + np.arange(5)) % 7
DATA = {"ids": IDS, "gain": np.ones((24, 1, 1), np.float32), "labels": IDS}


class NextId(nn.Module):
    """Like a language model of transformers, it shifts the labels itself."""

    def __init__(self):
        gl.use_device("reference")
        gl.seed(0)
        self.table = nn.Embedding(7, 7)

    def forward(self, ids, gain=1, labels=None):
        logits = self.table(ids) * gain
        if labels is None:
            return {"logits": logits}
        return {"loss": F.cross_entropy(logits[:, :-1], labels[:, 1:]), "logits": logits}


def fitted(data, **options):
    model = NextId()
    optimizer = optim.SGD(model.parameters(), lr=20.0)
    options = {"epochs": 3, "batch_size": 12, "shuffle": False, "progress": False} | options
    return model, gl.fit(model, data, optimizer=optimizer, **options)


def halves(data):
    return [{name: x[at : at + 12] for name, x in data.items()} for at in (0, 12)]


INPUTS = {"ids": IDS, "gain": DATA["gain"]}


@pytest.mark.parametrize(
    ("data", "loss"),
    [
        (DATA, None),
        (halves(DATA), None),
        (halves(DATA), lambda output: output["loss"]),
        ((INPUTS, IDS), None),
        (((IDS, DATA["gain"]), IDS), None),
        (({"ids": IDS[:, :-1]}, IDS[:, 1:]), F.cross_entropy),
        ([[x, x["ids"] + 0] for x in halves(INPUTS)], None),
    ],
)
def test_every_form_trains_alike(data, loss):
    _, expected = fitted(
        (IDS[:, :-1], IDS[:, 1:]), loss=lambda x, y: F.cross_entropy(x["logits"], y)
    )
    _, history = fitted(data, loss=loss)
    np.testing.assert_allclose(history["loss"], expected["loss"], rtol=1e-5)


def test_metrics_use_the_labels_as_the_model_shifted_them():
    model, history = fitted(DATA, validation=halves(DATA), metrics=["accuracy"])
    assert history["val_accuracy"][-1] == 1
    assert gl.evaluate(model, DATA) == {"loss": pytest.approx(history["val_loss"][-1])}
    for data in INPUTS, halves(INPUTS), (INPUTS, IDS):
        np.testing.assert_array_equal(gl.predict(model, data).argmax(-1), (IDS + 1) % 7)


def test_mistakes_are_named():
    with pytest.raises(gl.GradloomError, match=r"keys \['logits'\].*Pass loss="):
        fitted(INPUTS)
    with pytest.raises(gl.GradloomError, match="'text' is no array of numbers"):
        fitted(DATA | {"text": ["a"] * 24})
