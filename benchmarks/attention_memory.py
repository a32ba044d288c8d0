"""Prints the peak device memory of one causal attention, forward and backward, as context grows.

The batch is 1, with 12 heads of 64. The peak includes the float32 inputs and gradients. Memory that
grows linearly keeps the same figure a token.
"""

import argparse
import gc
import sys

import numpy as np

import gradloom as gl
from benchmarks.options import PRECISIONS, list_of, positive
from gradloom import nn
from gradloom.backends.choice import current_device
from gradloom.nn import functional as F
from gradloom.tensors.tracing.compile import precision_on

HEADS, HEAD_SIZE = 12, 64


def run_attention(context, precision):
    generator, shape = np.random.default_rng(0), (4, 1, HEADS, context, HEAD_SIZE)
    *arrays, weights = generator.standard_normal(shape, np.float32)
    inputs = [nn.Parameter(array) for array in arrays]

    @gl.compile(precision=precision)
    def gradients(weights):
        mixed = F.scaled_dot_product_attention(*inputs, is_causal=True)
        return gl.grad((mixed * weights).sum(), inputs)

    if not all(np.isfinite(gradient.numpy()).all() for gradient in gradients(weights)):
        raise gl.GradloomError("A gradient is not finite.")


def peak_bytes(context, precision):
    pool = current_device().pool
    gc.collect()  # the plan for the last context still holds its memory
    pool.release_idle()
    before = pool.peak_bytes = pool.held_bytes
    run_attention(context, precision)
    return pool.peak_bytes - before


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.attention_memory", description=__doc__)
    add = parser.add_argument
    add("--devices", type=list_of(str), default="cuda", help="default: %(default)s")
    add("--precision", choices=PRECISIONS, default="bf16", help="default: %(default)s")
    add(
        "--contexts",
        type=list_of(positive(int)),
        default="1024,2048,4096,8192,10240",
        help="default: %(default)s",
    )
    arguments = parser.parse_args()
    print("| Device | Precision | Context | Peak bytes | MiB | KiB a token |")
    print("| --- | --- | --- | --- | --- | --- |")
    has_failed = False
    for device in arguments.devices:
        info = gl.use_device(device)
        precision = precision_on(current_device(), arguments.precision)
        for context in arguments.contexts:
            try:
                peak = peak_bytes(context, precision)
                figures = f"{peak:,} | {peak / 2**20:.1f} | {peak / context / 2**10:.1f}"
            except gl.GradloomError as error:
                figures, has_failed = f"**failed: {error}** | |", True
            print(f"| {info.name} | {precision} | {context:,} | {figures} |", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
