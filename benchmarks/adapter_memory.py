"""Prints the device memory of training adapters for a model of SmolLM2-1.7B's shape.

The frozen weights are seeded bf16, the adapters have rank 16, and blocks are recomputed. Two
micro-batches of one text make an update. The driver's figure is for the whole card, with the
context and the kernels, so no other program should be using it.
"""

import argparse
import time

import numpy as np

import gradloom as gl
from benchmarks.options import PRECISIONS, positive
from gradloom.backends.choice import current_device
from gradloom.models import matrices
from gradloom.nn import functional as F
from gradloom.nn import initial

VOCABULARY, WIDTH = 49152, 2048
MICRO_BATCHES = 2


def seeded_model(layers):
    with initial.shapes_only():
        model = gl.models.Llama(VOCABULARY, 8192, layers, 32, WIDTH, hidden=8192, weights="bf16")
    # Drawing 1.7 billion numbers would take longer than all the rest, so a million are repeated.
    drawn = np.random.default_rng(0).normal(0, matrices.DEVIATION, 1_000_003)
    elements = matrices.rounded(drawn, "bf16")
    for layer in model.modules():
        if isinstance(layer, gl.nn.RMSNorm):
            layer.weight = initial.constant((WIDTH,), 1)
        elif isinstance(layer, matrices.Packed) and layer is not model.head:
            elements = np.roll(elements, 1)
            layer.fill(np.resize(elements, layer.shape))
    matrices.tie(model.head, model.token_embedding)
    model.recomputes = True
    return gl.lora(model, 16)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.adapter_memory", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="default: %(default)s")
    add("--precision", choices=PRECISIONS, default="bf16", help="default: %(default)s")
    add("--context", type=positive(int), default=1024, help="default: %(default)s")
    add("--layers", type=positive(int), default=24, help="default: %(default)s")
    add("--updates", type=positive(int), default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    info = gl.use_device(arguments.device)
    gl.seed(0)
    model = seeded_model(arguments.layers)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = gl.optim.AdamW(trained, 3e-4, max_grad_norm=1.0, accumulation_steps=MICRO_BATCHES)

    @gl.compile(precision=arguments.precision)
    def step(ids):
        loss = F.cross_entropy(model(ids[:, :-1]), ids[:, 1:])
        optimizer.minimize(loss)
        return loss

    ids = np.random.default_rng(0).integers(VOCABULARY, size=(1, arguments.context + 1))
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
