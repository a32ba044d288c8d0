"""Whether a side computes what eager PyTorch does in f32. A time counts only if it does."""

import math

import numpy as np

F32_TOLERANCE = 1e-4
# Where PyTorch's own gradient misses the oracle's, as in bf16, another may be so many times as far.
MOST_RATIO = 2
_ZERO_SHARE = 1e-4  # of the median gradient's norm


def write_gradients(file, gradients):
    """One after another with no header, so that a reader can map the file."""
    with open(file, "wb") as stream:
        for gradient in gradients.values():
            stream.write(np.ascontiguousarray(gradient, np.float32))


def gradient_errors(gradients, expected_file):
    """Each gradient's distance from the file's, by relative norm.

    Some are zero but for rounding, such as that of a bias before a norm. They have no size of their
    own to be relative to, and take that of all gradients together.
    """
    stored, start, distances, sizes = np.memmap(expected_file, np.float32, "r"), 0, {}, {}
    for name, gradient in gradients.items():
        expected = stored[start : start + gradient.size]
        distances[name], sizes[name] = _norm(gradient.reshape(-1) - expected), _norm(expected)
        start += gradient.size
    least, whole = _ZERO_SHARE * np.median([*sizes.values()]), math.hypot(*sizes.values())
    return {
        name: _quotient(distances[name], size if size > least else whole)
        for name, size in sizes.items()
    }


def _norm(vector):
    return math.sqrt(np.einsum("i,i", vector, vector, dtype=np.float64))


def _quotient(error, scale):
    quotient = error / scale if scale else math.inf if error else 0.0
    return math.inf if math.isnan(quotient) else quotient  # max() would pass over a NaN


def worst_ratio(row, peer):
    """The parameter whose error is largest beside the peer's, and how many times that it is.

    An error within the tolerance of f32 passes in any precision.
    """
    ratios = {
        name: _quotient(error, max(peer["gradient_errors"][name], F32_TOLERANCE / MOST_RATIO))
        for name, error in row["gradient_errors"].items()
    }
    worst = max(ratios, key=ratios.get)
    return worst, ratios[worst]


def judge(row, eager):
    """The verdict on a row, given eager PyTorch's row in the same precision."""
    errors = row["gradient_errors"]
    loss_error = float(np.abs(np.subtract(row["losses"], eager["true_losses"])).max())
    verdict = {"loss_error": loss_error, "gradient_error": max(errors.values())}
    if row["precision"] == "f32":
        agrees = loss_error <= F32_TOLERANCE and all(
            error <= max(F32_TOLERANCE, MOST_RATIO * eager["gradient_errors"][name])
            for name, error in errors.items()
        )
        return verdict | {"agrees": agrees, "worst_gradient": max(errors, key=errors.get)}
    worst, ratio = worst_ratio(row, eager)
    agrees = math.isfinite(loss_error) and ratio <= MOST_RATIO
    return verdict | {"agrees": agrees, "worst_gradient": worst, "gradient_ratio": ratio}
