"""Random tensors, drawn on the device. `gl.seed` makes them repeat."""

from gradloom.tensors.randomness import normal, uniform

__all__ = ["normal", "uniform"]
