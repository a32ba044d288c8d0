"""PyTorch's ATen operators in terms of our tensor functions, in a file for each topic."""

from gradloom.frontends.torch.aten import (  # noqa: F401 (importing them fills the table)
    attention,
    complex,
    creation,
    indexing,
    layers,
    losses,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    running,
    scatters,
    shapes,
    sorting,
    special,
    writes,
)
from gradloom.frontends.torch.aten.table import OPERATORS

__all__ = ["OPERATORS"]
