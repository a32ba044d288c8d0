"""A GAN learns to draw points on a ring. Both of its optimizers step in one compiled function."""

import numpy as np

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F

BATCH, NOISE, STEPS = 128, 8, 3000


def network(inputs, outputs):
    hidden = [nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


gl.seed(0)
generator, critic = network(NOISE, 2), network(2, 1)
rate = optim.warmup_cosine(2e-3, STEPS)
generator_optimizer = optim.Adam(generator.parameters(), rate, betas=(0.5, 0.99))
critic_optimizer = optim.Adam(critic.parameters(), rate, betas=(0.5, 0.99))


def real_points():
    angles = gl.random.uniform(0, 2 * np.pi, BATCH)
    return gl.stack([gl.cos(angles), gl.sin(angles)], 1) + gl.random.normal(0, 0.05, (BATCH, 2))


def critic_loss(points, verdict):
    return F.binary_cross_entropy_with_logits(critic(points), gl.full((BATCH, 1), verdict))


@gl.compile
def step():
    fakes = generator(gl.random.normal(size=(BATCH, NOISE)))
    # Each optimizer moves only its own network, so nothing needs to be detached or frozen.
    critic_optimizer.minimize(critic_loss(real_points(), 1.0) + critic_loss(fakes, 0.0))
    generator_optimizer.minimize(critic_loss(fakes, 1.0))


def report(when):
    """The share of generated points near the ring, and that of its emptiest eighth."""
    x, y = gl.predict(generator, np.random.default_rng(0).normal(size=(2048, NOISE))).T
    near = np.mean(abs(np.hypot(x, y) - 1) < 0.15)
    emptiest = np.histogram(np.arctan2(y, x), 8, (-np.pi, np.pi))[0].min() / len(x)
    print(f"{when}: {near:.0%} of points are on the ring; its emptiest eighth has {emptiest:.0%}.")
    return near, emptiest


report("Before")
for _ in range(STEPS):
    step()
near, emptiest = report("After")
