"""A tiny problem, and the shortest way to train on it."""

import sys

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends.choice import current_device
from gradloom.nn import functional as F


@pytest.fixture(autouse=True)
def on_reference():
    gl.use_device("reference")
    gl.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


def problem(rows=50, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)
    return x, x[:, :3].argmax(1)


def network(dropout=0.0):
    gl.seed(1)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 3))


def fit(model, data, lr=0.1, **options):
    options = {"loss": F.cross_entropy, "batch_size": 16, "progress": False, **options}
    if "optimizer" not in options:
        options["optimizer"] = optim.SGD(model.parameters(), lr=lr)
    return gl.fit(model, data, **options)


def weights(model):
    return np.concatenate([parameter.numpy().ravel() for parameter in model.parameters()])


def row_losses(model, x, y):
    logits = model(x).numpy().astype(np.float64)
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y]


def leave_no_room(monkeypatch):
    monkeypatch.setattr(type(current_device()), "free_memory", lambda self: 0)
