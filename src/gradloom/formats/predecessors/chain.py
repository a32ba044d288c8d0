"""Builds a Sequential for a library whose values travel as flat rows."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from gradloom import nn
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError, GradloomError
from gradloom.formats.untrusted import MOST_BYTES, require_within
from gradloom.nn import initial

MOST_LAYERS = 1_000
Layer = TypeVar("Layer", bound=nn.Module)


@contextmanager
def in_layer(number: int) -> Iterator[None]:
    """Says which of the file's layers an error is about."""
    try:
        yield
    except GradloomError as error:
        error.args = (f"in layer {number}, {error}",)
        raise


def with_weights(make: Callable[[], Layer], **weights: Array) -> Layer:
    """The layer with these parameters. No random numbers are drawn for it."""
    with initial.shapes_only():
        layer = make()
    for name, values in weights.items():
        shape = getattr(layer, name).shape
        if values.size != math.prod(shape):
            raise DataError(
                f"it has {values.size:,} values for a {name} that needs {math.prod(shape):,}"
            )
        setattr(layer, name, nn.Parameter(values.reshape(shape)))
    return layer


class Chain:
    """The layers so far, and the shape of one example after them."""

    def __init__(self, width: int) -> None:
        self.shape: Shape = (width,)
        self.layers: list[nn.Module] = []

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def add(self, layer: nn.Module, shape: Shape | None = None) -> None:
        """`shape` is that of its result, if it differs from its input's."""
        if not self.layers and shape is None:
            self.layers.append(nn.Reshape(*self.shape))  # so that the model knows its input's width
        self.layers.append(layer)
        self.shape = self.shape if shape is None else shape
        if min(self.shape) < 1:
            raise DataError("its window is larger than its input")
        require_within("the size of its result", self.width, MOST_BYTES // 4)

    def require_width(self, width: int) -> None:
        if width != self.width:
            raise DataError(f"it takes {width:,} values, but is given {self.width:,}")

    def reshape(self, shape: Shape) -> None:
        self.require_width(math.prod(shape))
        if shape != self.shape:
            self.add(nn.Flatten() if len(shape) == 1 else nn.Reshape(*shape), shape)

    def flatten(self) -> None:
        self.reshape((self.width,))

    def dense(self, weight: Array, bias: Array) -> None:
        """`weight` is [inputs, outputs]."""
        inputs, outputs = weight.shape
        self.reshape((inputs,))
        layer = with_weights(lambda: nn.Linear(inputs, outputs), weight=weight.T, bias=bias)
        self.add(layer, (outputs,))

    def activate(self, name: str) -> None:
        match name:
            case "relu":
                self.add(nn.ReLU())
            case "sigmoid":
                self.add(nn.Sigmoid())
            case "tanh":
                self.add(nn.Tanh())
            case "softmax":  # over all of an example's values, even those of an image
                self.flatten()
                self.add(nn.Softmax(-1))
            case _:
                assert name == "linear"

    def finish(self) -> nn.Sequential:
        self.flatten()
        if not self.layers:  # the file's only changed how the values are seen
            self.layers.append(nn.Reshape(*self.shape))
        return nn.Sequential(*self.layers)
