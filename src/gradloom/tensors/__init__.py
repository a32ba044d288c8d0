"""Tensors, state, gradient rules and `compile`."""

# The class and the operations need each other; starting from the class resolves the circle.
from gradloom.tensors.tensor import Tensor

__all__ = ["Tensor"]
