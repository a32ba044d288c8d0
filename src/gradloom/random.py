"""Random tensors, drawn on the device. `gl.seed` makes them repeat."""

from gradloom.tensors.ops.randomness import normal, uniform

__all__ = ["normal", "uniform"]
