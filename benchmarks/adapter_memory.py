"""Prints the device memory of training adapters for a model of a published shape.

The frozen weights are seeded, the adapters have rank 16, and blocks are recomputed. Two
micro-batches of one text make an update. The driver's figure is for the whole card, with the
context and the kernels, so no other program should be using it.
"""

import argparse
import time

import numpy as np

import gradloom as gl
from benchmarks.language_shapes import SHAPES, seeded_model
from benchmarks.options import PRECISIONS, positive
from gradloom.backends.choice import current_device
from gradloom.nn import functional as F

RANK, MICRO_BATCHES = 16, 2


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.adapter_memory", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="default: %(default)s")
    add("--precision", choices=PRECISIONS, default="bf16", help="default: %(default)s")
    add("--context", type=positive(int), default=1024, help="default: %(default)s")
    add("--shape", choices=SHAPES, default="llama-3.1-8b", help="default: %(default)s")
    add("--weights", default="q4", help="default: %(default)s")
    add("--updates", type=positive(int), default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    info = gl.use_device(arguments.device)
    gl.seed(0)
    model = gl.lora(seeded_model(arguments.shape, arguments.weights), RANK).train()
    model.recomputes = True
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = gl.optim.AdamW(trained, 3e-4, max_grad_norm=1.0, accumulation_steps=MICRO_BATCHES)

    @gl.compile(precision=arguments.precision)
    def step(ids):
        loss = F.cross_entropy(model(ids[:, :-1]), ids[:, 1:])
        optimizer.minimize(loss)
        return loss

    ids = np.random.default_rng(0).integers(model.vocab_size, size=(1, arguments.context + 1))
    losses = []
    for _ in range(arguments.updates * MICRO_BATCHES):
        start = time.perf_counter()
        losses.append(step(ids).item())
        seconds = time.perf_counter() - start
    device = current_device()
    print(f"{info.name} ({info.description}), {arguments.precision}")
    print(f"The loss goes from {losses[0]:.3f} to {losses[-1]:.3f}; a step takes {seconds:.3f} s.")
    print(f"Peak of gradloom's blocks: {device.pool.peak_bytes / 1e9:.2f} GB")
    if info.name.startswith("cuda"):  # the other drivers do not tell
        print(f"In use on the card: {(info.memory - device.spare_memory()) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
