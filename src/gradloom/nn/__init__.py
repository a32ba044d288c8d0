"""Layers. Names, arguments and defaults follow PyTorch; channels and classes come last."""

from gradloom.tensors.state import Buffer, Parameter

__all__ = ["Buffer", "Parameter"]
