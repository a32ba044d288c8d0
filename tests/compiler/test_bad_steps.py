"""A compiled step that meets a bad label or index changes no state, and nor do later steps."""

import numpy as np
import pytest
from oracle import normal

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F


class Recurrent(nn.Module):
    """Its ids are checked inside a loop."""

    def __init__(self):
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 3)

    def forward(self, ids):
        def step(state, own):
            return gl.tanh(state + self.table(own)), state

        return self.head(gl.scan(step, gl.zeros((len(ids), 4)), ids.T)[0])


IDS, LABELS = np.arange(24).reshape(8, 3) % 5, np.arange(8) % 3
CASES = {
    "label": (lambda: nn.Linear(4, 3), normal(8, 4)),
    "label after BatchNorm": (
        lambda: nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3)),
        normal(8, 4),
    ),
    "id": (lambda: nn.Sequential(nn.Embedding(5, 4), nn.Flatten(), nn.Linear(12, 3)), IDS),
    "id in a scan": (Recurrent, IDS),
}


@pytest.mark.parametrize("name", CASES)
def test_training_goes_on_as_if_the_bad_step_had_not_been(device, name):
    make, inputs = CASES[name]
    bad = (np.where(IDS == 4, 7, IDS), LABELS) if "id" in name else (inputs, LABELS + 5)

    def trained(*, stumbles):
        gl.seed(0)
        model = make()
        optimizer = optim.AdamW(model.parameters(), lr=0.1)

        @gl.compile
        def step(x, y):
            loss = F.cross_entropy(model(x), y)
            optimizer.minimize(loss)
            return loss

        step(inputs, LABELS).item()
        if stumbles:
            with pytest.raises(IndexError, match=r"got (label|id) [567]"):
                step(*bad)
                step(inputs, LABELS).item()  # which a GPU starts before the fault is known
        step(inputs, LABELS).item()
        return model.state_dict()

    stumbled, expected = trained(stumbles=True), trained(stumbles=False)
    for key, value in expected.items():
        np.testing.assert_array_equal(stumbled[key], value, err_msg=key)


def test_a_separate_update_is_not_applied_either(device):
    model = nn.Linear(4, 3)
    optimizer, before = optim.SGD(model.parameters(), lr=0.1), model.weight.numpy()
    find = gl.compile(lambda x, y: gl.grad(F.cross_entropy(model(x), y), model.parameters()))
    with pytest.raises(IndexError, match="got label"):
        gl.compile(optimizer.step)(find(normal(8, 4), LABELS + 5))
        model.weight.numpy()
    np.testing.assert_array_equal(model.weight, before)
