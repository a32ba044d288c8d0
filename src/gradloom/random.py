"""Random tensors, drawn on the device. `gl.seed` makes them repeat."""

from gradloom.tensors.ops.distributions import (
    bernoulli,
    beta,
    categorical,
    gamma,
    integers,
    permutation,
)
from gradloom.tensors.ops.randomness import normal, uniform

randint = integers  # NumPy has both names

__all__ = [
    "bernoulli",
    "beta",
    "categorical",
    "gamma",
    "integers",
    "normal",
    "permutation",
    "randint",
    "uniform",
]
