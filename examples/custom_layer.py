"""A layer, a gradient rule and a loss of your own, which compile like the built-in ones.

The layer's weights act as -1, 0 or 1. The network learns which points lie within a circle.
"""

import numpy as np

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F


@gl.custom_gradient
def ternary(weight):
    """Rounding has no slope to learn from, so the gradient passes straight through."""
    return gl.round(weight).clip(-1, 1), lambda gradient: gradient


class TernaryLinear(nn.Module):
    def __init__(self, inputs, outputs):
        self.weight = nn.Parameter(gl.random.uniform(-1, 1, (outputs, inputs)))
        self.scale = nn.Parameter(inputs**-0.5)

    def forward(self, x):
        return F.linear(x, ternary(self.weight)) * self.scale


def hinge_loss(scores, signs):
    return F.relu(1 - scores * signs).mean()


gl.seed(0)
points = np.random.default_rng(0).uniform(-1, 1, (5000, 2))
signs = np.where((points**2).sum(axis=1, keepdims=True) < 2 / np.pi, 1.0, -1.0)  # half are inside

model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), TernaryLinear(32, 1))
optimizer = optim.Adam(model.parameters(), optim.warmup_cosine(3e-2, total_steps=800))
first_weights = ternary(model[2].weight).numpy()
train = points[:4000], signs[:4000]
gl.fit(model, train, loss=hinge_loss, optimizer=optimizer, steps=800, progress=False)

accuracy = np.mean(np.sign(gl.predict(model, points[4000:])) == signs[4000:])
changed = np.sum(ternary(model[2].weight).numpy() != first_weights)
print(f"Accuracy on new points {accuracy:.1%}. {changed} of 32 ternary weights have changed.")
