"""Layers that were trained on some clothes tell three new kinds apart from ten pictures each."""

import numpy as np

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F

OLD_KINDS, NEW_KINDS = [1, 2, 3, 5, 6, 8, 9], [0, 4, 7]  # The new: T-shirt, coat and sneaker.

gl.seed(0)
train, test = gl.data.fashion_mnist()


def pictures_of(kinds, count, source):
    """`count` pictures of each kind, labelled by its place in `kinds`."""
    images, labels = source
    chosen = np.concatenate([np.flatnonzero(labels == kind)[:count] for kind in kinds])
    return images[chosen], np.repeat(range(len(kinds)), count)


def train_on(model, data, steps):
    optimizer = optim.Adam(model.parameters(), lr=3e-3)
    gl.fit(model, data, loss=F.cross_entropy, optimizer=optimizer, steps=steps, progress=False)


old_model = nn.Sequential(
    nn.Conv2d(1, 16, 5, stride=2),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(12 * 12 * 16, 64),
    nn.ReLU(),
    nn.Linear(64, len(OLD_KINDS)),
)
train_on(old_model, pictures_of(OLD_KINDS, 1600, train), steps=700)
gl.save(old_model, "old_kinds.safetensors")

# Keep all but the last layer, frozen, and train only a new last layer.
body = gl.load("old_kinds.safetensors")[:-1]
body.freeze()
new_model = body + nn.Sequential(nn.Linear(64, len(NEW_KINDS)))
train_on(new_model, pictures_of(NEW_KINDS, 10, train), steps=200)

results = gl.evaluate(new_model, pictures_of(NEW_KINDS, 640, test), metrics=["accuracy"])
print(f"Test accuracy on the new kinds {results['accuracy']:.1%}, where guessing gets 33%.")
