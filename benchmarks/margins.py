"""Finds the examples on which rounding would decide a ReLU or a pooling in the checked step.

Where it does, two correct gradients differ by 1e-3, so those examples are left out of the batch.
"""

from dataclasses import replace

import numpy as np

from benchmarks.workloads import shared_weights

# Activations are near 1, and f32 kernels miss them by up to 1e-6.
LEAST_MARGIN = 1e-5


def _convolve(images, weight):
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    return np.tensordot(windows, weight, [(4, 5, 3), (1, 2, 3)])


def _margin(workload, weights, x):
    """How close the nearest decision is in one example's forward pass, which is in float64."""
    gaps = []
    for number in range(len(workload.convolutions)):
        layer = f"convolutions.{number}"
        x = _convolve(x, weights[f"{layer}.weight"]) + weights[f"{layer}.bias"]
        corners = [x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)]
        second, largest = np.sort(corners, axis=0)[-2:]
        gaps += [np.abs(largest), (largest - second)[largest > 0]]
        x = np.maximum(largest, 0)
    for number in range(len(workload.linears) - 1):
        x = weights[f"linears.{number}.weight"] @ x.ravel() + weights[f"linears.{number}.bias"]
        gaps.append(np.abs(x))
        x = np.maximum(x, 0)
    return min(gap.min() for gap in gaps)


def close_calls(workload, batch):
    """The places of the examples that a classifier's data must skip to give a clear batch."""
    weights = {name: array.astype(np.float64) for name, array in shared_weights(workload).items()}
    skipped, checked = [], 0
    while checked < batch + len(skipped):
        inputs, _ = replace(workload, skipped=()).data(batch + len(skipped))
        skipped += [
            place
            for place in range(checked, len(inputs))
            if _margin(workload, weights, inputs[place : place + 1]) < LEAST_MARGIN
        ]
        checked = len(inputs)
    return skipped
