"""Times eager mode and changing shapes beside eager PyTorch: python -m benchmarks.waiting

`eager` times a small MLP's forward pass, at one batch size and at sizes that it has not seen, and
a training step of the mlp workload. `lengths` trains a two-layer transformer on batches of 100
lengths, from an empty cache. Both sides start from the same weights and get the same batches.
"""

import argparse
import contextlib
import itertools
import os
import resource
import statistics
import tempfile
import time

import numpy as np
import torch

import gradloom as gl
from benchmarks.options import positive
from gradloom import nn, optim
from gradloom.backends.choice import current_device
from gradloom.nn import functional as F

SMALL_WIDTHS, SMALL_BATCH = (64, 128, 128, 10), 32
MLP_WIDTHS, MLP_BATCH = (784, 512, 512, 10), 128
VOCABULARY, WIDTH, HEADS, BATCH, LENGTHS = 1000, 256, 4, 16, range(20, 120)

# A caller that shares its machine replaces this, to have it alone while something is timed.
alone = contextlib.nullcontext


class Sides:
    """The two libraries, on the same hardware."""

    def __init__(self, device, clock):
        gl.use_device(device)
        self.peer_device = "cpu" if device == "cpu" else "cuda"
        self.clock = clock

    def wait(self):
        current_device().synchronize()
        if self.peer_device == "cuda":
            torch.cuda.synchronize()

    def seconds(self, function, calls):
        """For each of `calls`, which are tuples of arguments."""
        self.wait()
        began = self.clock()
        for arguments in calls:
            function(*arguments)
        self.wait()
        return (self.clock() - began) / len(calls)

    def race(self, ours, theirs, calls):
        """The median seconds of a call, on each side. They take turns."""
        rounds = [[self.seconds(x, [()] * calls) for x in (ours, theirs)] for _ in range(9)]
        return [statistics.median(side) for side in zip(*rounds, strict=True)]

    def both(self, array):
        peer = torch.from_numpy(array).to(self.peer_device)
        return gl.tensor(array), peer if peer.is_floating_point() else peer.long()

    def with_same_weights(self, ours, theirs):
        theirs.load_state_dict({k: torch.tensor(x.numpy()) for k, x in ours.state_dict().items()})
        return ours, theirs.to(self.peer_device)


def mlp(layers, widths):
    pairs = ((layers.Linear(*sizes), layers.ReLU()) for sizes in itertools.pairwise(widths))
    return layers.Sequential(*[*itertools.chain(*pairs)][:-1])


def show(name, ours, theirs, unit="µs", scale=1e6):
    figures = f"gradloom {ours * scale:.4g} {unit}, PyTorch {theirs * scale:.4g} {unit}"
    print(f"{name}: {figures}, ratio {ours / theirs:.2f}", flush=True)


def time_forward(sides):
    generator = np.random.default_rng(0)
    ours, theirs = sides.with_same_weights(mlp(nn, SMALL_WIDTHS), mlp(torch.nn, SMALL_WIDTHS))

    def batch(rows):
        return sides.both(generator.standard_normal((rows, SMALL_WIDTHS[0]), np.float32))

    x, peer_x = batch(SMALL_BATCH)
    np.testing.assert_allclose(ours(x).numpy(), theirs(peer_x).detach().cpu(), atol=1e-5)
    batches = [batch(rows) for rows in range(1, 201) if rows != SMALL_BATCH]
    with alone():
        show("forward", *sides.race(lambda: ours(x), lambda: theirs(peer_x), 200))
        with gl.no_grad(), torch.no_grad():
            show("forward, no history", *sides.race(lambda: ours(x), lambda: theirs(peer_x), 200))
        own = [sides.seconds(ours, [(x,)]) for x, _ in batches]
        peer = [sides.seconds(theirs, [(x,)]) for _, x in batches]
    for summary in statistics.median, statistics.mean:
        show(f"forward at a new batch size, {summary.__name__}", summary(own), summary(peer))


def peer_step(model, optimizer, x, y):
    optimizer.zero_grad()
    logits = model(x)
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), y.flatten())
    loss.backward()
    optimizer.step()
    return loss.detach()


def our_step(model, optimizer, x, y):
    loss = F.cross_entropy(model(x), y)
    optimizer.minimize(loss)
    return loss


def time_training(sides):
    generator = np.random.default_rng(0)
    ours, theirs = sides.with_same_weights(mlp(nn, MLP_WIDTHS), mlp(torch.nn, MLP_WIDTHS))
    x, peer_x = sides.both(generator.standard_normal((MLP_BATCH, MLP_WIDTHS[0]), np.float32))
    y, peer_y = sides.both(generator.integers(0, MLP_WIDTHS[-1], MLP_BATCH, np.int32))
    own = ours, optim.AdamW(ours.parameters(), 3e-4), x, y
    peer = theirs, torch.optim.AdamW(theirs.parameters(), 3e-4), peer_x, peer_y
    for _ in range(3):
        np.testing.assert_allclose(our_step(*own).item(), peer_step(*peer).item(), rtol=1e-4)
    with alone():
        show("training step", *sides.race(lambda: our_step(*own), lambda: peer_step(*peer), 20))


def transformer(layers, arange, **causal):
    class Transformer(layers.Module):
        def __init__(self):
            super().__init__()
            self.tokens = layers.Embedding(VOCABULARY, WIDTH)
            self.positions = layers.Embedding(LENGTHS.stop, WIDTH)
            options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
            self.blocks = layers.ModuleList(
                layers.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, **options) for _ in range(2)
            )
            self.head = layers.Linear(WIDTH, VOCABULARY)

        def forward(self, ids):
            length = ids.shape[1]
            x = self.tokens(ids) + self.positions(arange(length))
            masks = {name: make(length) for name, make in causal.items()}
            for block in self.blocks:
                x = block(x, is_causal=True, **masks)
            return self.head(x)

    return Transformer()


def time_lengths(sides, steps):
    def peer_arange(length):
        return torch.arange(length, device=sides.peer_device)

    def peer_mask(length):  # PyTorch's layer insists on one, though is_causal makes it unused
        return torch.nn.Transformer.generate_square_subsequent_mask(length, sides.peer_device)

    ours, theirs = sides.with_same_weights(
        transformer(nn, gl.arange), transformer(torch.nn, peer_arange, src_mask=peer_mask)
    )
    optimizer = optim.AdamW(ours.parameters(), 3e-4)
    peer_optimizer = torch.optim.AdamW(theirs.parameters(), 3e-4)
    step = gl.compile(lambda x, y: our_step(ours, optimizer, x, y))

    generator = np.random.default_rng(0)
    lengths = np.concatenate([generator.permutation(LENGTHS) for _ in range(-(-steps // 100))])
    # Each row counts up in strides of its own, which a model can learn.
    starts, strides = generator.integers(0, [[[[VOCABULARY]]], [[[4]]]], (2, steps, BATCH, 1))
    rows = [
        (start + stride * np.arange(length + 1)) % VOCABULARY
        for start, stride, length in zip(starts, strides, lengths, strict=False)
    ]
    own, peer, peaks = [], [], []

    def train_ours(tokens):
        own.append(step(tokens[:, :-1], tokens[:, 1:]))
        if len(own) in (steps // 2, steps):
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            peaks.append(f"{current_device().pool.peak_bytes >> 20} and {resident} MiB")

    def train_theirs(tokens):
        tokens = torch.from_numpy(tokens).to(sides.peer_device)
        peer.append(peer_step(theirs, peer_optimizer, tokens[:, :-1], tokens[:, 1:]))

    calls = [(tokens,) for tokens in rows]
    with alone():
        firsts, laters = (
            np.array([sides.seconds(train, part) for train in (train_ours, train_theirs)])
            for part in (calls[:100], calls[100:])
        )
    show("the first 100 steps, each at a new length", *firsts * 100, "s", 1)
    show("a later step", *laters, "ms", 1e3)
    show(f"all {steps} steps", *firsts * 100 + laters * (steps - 100), "s", 1)
    errors = np.abs(np.array([float(x) for x in own]) / [float(x) for x in peer] - 1)
    print(f"last losses: {float(own[-1]):.4f} and {float(peer[-1]):.4f}")
    print(f"their largest relative difference in 100 steps: {errors[:100].max():.1e}")
    print(f"peak memory of the device and the host, halfway and at the end: {'; '.join(peaks)}")


def main(command_line=None):
    parser = argparse.ArgumentParser("python -m benchmarks.waiting", description=__doc__)
    add = parser.add_argument
    add("part", choices=["eager", "lengths"])
    add("--device", default="cpu", help="PyTorch runs on cuda beside any GPU; default: cpu")
    add("--steps", type=positive(int), default=2000, help="of `lengths`; default: %(default)s")
    add("--cpu-time", action="store_true", help="one thread and its CPU time, on a busy machine")
    arguments = parser.parse_args(command_line)
    if arguments.steps <= len(LENGTHS):
        parser.error(f"--steps must be more than the {len(LENGTHS)} lengths")
    if arguments.cpu_time:
        os.environ["GRADLOOM_THREADS"] = "1"
    if threads := os.environ.get("GRADLOOM_THREADS"):
        torch.set_num_threads(int(threads))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRADLOOM_CACHE"] = cache
        sides = Sides(
            arguments.device, time.process_time if arguments.cpu_time else time.perf_counter
        )
        gl.seed(0)
        if arguments.part == "eager":
            time_forward(sides)
            time_training(sides)
        else:
            time_lengths(sides, arguments.steps)


if __name__ == "__main__":
    main()
