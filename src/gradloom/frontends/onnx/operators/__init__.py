"""ONNX's operators, written with our tensor functions. Importing a file enters its operators."""

from gradloom.frontends.onnx.operators import (  # noqa: F401
    attention,
    classical,
    control,
    indexing,
    maps,
    norms,
    products,
    quantised,
    recurrent,
    reductions,
    resizing,
    shapes,
    signals,
    values,
    windows,
)
from gradloom.frontends.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
