"""One run of one case on one device: its inputs, and the way that its functions are called."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import gradloom as gl
from gradloom.diagnosis.comparison import Tolerance
from gradloom.dtypes import OPERAND_TYPES, Precision
from gradloom.tensors.context import deferring
from gradloom.tensors.tensor import Tensor

_SMALLEST_NORMAL = 2.0**-14  # of float16. A device may take anything smaller for zero.


class Trial:
    """Two trials with the same `precision` and `is_large` draw the same inputs."""

    def __init__(self, precision: Precision, *, is_large: bool, is_reference: bool = False) -> None:
        self._input_type = OPERAND_TYPES[precision].numpy
        self._precision = "f32" if is_reference else precision
        self._is_large = is_large
        self._generator = np.random.default_rng(0)
        gl.seed(0)

    def size(self, small: int, large: int) -> int:
        """A real GPU takes its large tiles only for sizes that a GPU in software cannot afford."""
        return large if self._is_large else small

    def _exact(self, values: Any) -> Tensor:
        """Float32 values that the precision's own type holds, so that casting loses nothing."""
        values = np.where(np.abs(values) < _SMALLEST_NORMAL, 0, values)
        return gl.tensor(values.astype(self._input_type).astype(np.float32))

    def normal(self, *shape: int) -> Tensor:
        return self._exact(self._generator.standard_normal(shape, np.float32))

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self._exact(self._generator.uniform(low, high, shape))

    def weights(self, *shape: int) -> Tensor:
        """[outputs, ...], scaled so that a layer's outputs are as large as its inputs."""
        return self._exact(self._generator.normal(0, math.prod(shape[1:]) ** -0.5, shape))

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return gl.tensor(self._generator.integers(low, high, shape, np.int32))

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return gl.compile(function, precision=self._precision)

    def differentiate(
        self, function: Callable[..., Any], *inputs: Tensor, is_eager: bool = False
    ) -> list[Tensor]:
        """The function's results, and then the gradient of each float input.

        The loss weights the results at random, so that no two elements count alike.
        """

        def results_of(inputs: Sequence[Tensor]) -> list[Tensor]:
            returned = function(*inputs)
            return [returned] if isinstance(returned, Tensor) else [*returned]

        def run(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
            results = results_of(inputs)
            terms = [(x * weight).sum() for x, weight in zip(results, weights, strict=True)]
            loss = sum(terms[1:], terms[0])
            return [*results, *gl.grad(loss, [x for x in inputs if x.dtype == np.float32])]

        with deferring(None):  # nothing is computed
            shapes = [x.shape for x in results_of(inputs)]
        weights = [self.normal(*shape) for shape in shapes]
        return [*(run if is_eager else self.compile(run))(inputs, weights)]


class Case(NamedTuple):
    name: str
    run: Callable[[Trial], Sequence[Tensor]]
    tolerance: Tolerance
    has_products: bool  # without any, every precision gives the same kernels
