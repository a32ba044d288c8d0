"""Whether a side computes what eager PyTorch does. A time counts only if it does."""

import numpy as np

TOLERANCE = 1e-4


def compare(losses, gradients_file, expected_losses, expected_gradients_file):
    """The largest error in a loss, and in a first gradient by relative norm."""
    loss_error = float(np.abs(np.subtract(losses, expected_losses)).max())
    with np.load(gradients_file) as gradients, np.load(expected_gradients_file) as expected:
        errors = {name: _relative_error(gradients[name], expected[name]) for name in expected}
    worst = max(errors, key=errors.get)
    return {
        "agrees": loss_error <= TOLERANCE and errors[worst] <= TOLERANCE,
        "loss_error": loss_error,
        "gradient_error": errors[worst],
        "worst_gradient": worst,
    }


def _relative_error(got, expected):
    expected = expected.astype(np.float64)
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    return float(np.nan_to_num(error, nan=np.inf))  # max() would pass over a NaN
