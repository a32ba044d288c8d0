"""A small diffusion model learns to turn noise into points on a spiral."""

import numpy as np

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F

BATCH, STEPS, LEVELS, WIDTH = 256, 3000, 50, 128

# Level 0 is the data, and the last level is pure noise: x = cos(angle) data + sin(angle) noise.
ANGLES = gl.linspace(0, np.pi / 2, LEVELS + 1)


def spiral(along):
    return gl.stack([gl.cos(3 * np.pi * along), gl.sin(3 * np.pi * along)], 1) * 2 * along[:, None]


class Denoiser(nn.Module):
    """Predicts a noisy point's velocity: how it moves as its angle grows."""

    def __init__(self):
        self.point, self.level = nn.Linear(2, WIDTH), nn.Embedding(LEVELS + 1, WIDTH)
        self.blocks = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        self.out = nn.Linear(WIDTH, 2)
        nn.init.normal_(self.point.weight, std=3)

    def forward(self, x, level):
        hidden = gl.sin(self.point(x))  # Fourier features, with which fine detail is learnt sooner
        for block in self.blocks:
            hidden = hidden + F.silu(block(hidden) + self.level(level))
        return self.out(hidden)


gl.seed(0)
model = Denoiser()
optimizer = optim.AdamW(model.parameters(), optim.warmup_cosine(3e-3, STEPS, warmup_steps=100))


@gl.compile
def train_step():
    data, noise = spiral(gl.random.uniform(0.2, 1, BATCH)), gl.random.normal(size=(BATCH, 2))
    level = gl.random.integers(1, LEVELS + 1, BATCH)
    cos, sin = gl.cos(ANGLES)[level, None], gl.sin(ANGLES)[level, None]
    velocity = model(cos * data + sin * noise, level)
    optimizer.minimize(F.mse_loss(velocity, cos * noise - sin * data))


@gl.compile
def generate():
    def denoise(x, level):
        """A DDIM step, which turns the point back by one level's angle."""
        turn = np.pi / 2 / LEVELS
        return np.cos(turn) * x - np.sin(turn) * model(x, level), None

    return gl.scan(denoise, gl.random.normal(size=(1000, 2)), gl.arange(LEVELS, 0, -1))[0]


def report(when):
    """The share of generated points near the spiral, and that of its emptiest fifth."""
    distances = gl.cdist(generate(), spiral(gl.linspace(0.2, 1, 500)))
    near = (distances.min(1) < 0.1).mean().item()
    emptiest = gl.bincount(distances.argmin(1) // 100, length=5).min().item() / 1000
    print(f"{when}: {near:.0%} of points are on the spiral; its emptiest fifth has {emptiest:.0%}.")
    return near, emptiest


report("Before")
for _ in range(STEPS):
    train_step()
near, emptiest = report("After")
