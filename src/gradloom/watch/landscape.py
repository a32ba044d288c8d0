"""The loss over a plane through the trained weights.

The plane is spanned by two random directions, in which each row or filter is as long as the
weights' own, so that the picture does not depend on their scale (Li and others, 2018).
"""

import time
from typing import Any

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import UsageError
from gradloom.nn.module import Module
from gradloom.tensors.ops.creation import tensor
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import compile
from gradloom.train.metrics.measures import batch_mean
from gradloom.train.named import call
from gradloom.train.run import Run
from gradloom.watch.examples import ExampleSource
from gradloom.watch.passes import undone

_SIDES = (21, 15, 11, 7, 5)  # of the grid, the best first. Odd, so that the centre is on it.
_FEWEST_ROWS, _MOST_ROWS = 4, 512
_MOST_WEIGHTS = 200_000_000  # the two directions take twice their memory


def landscape_of(run: Run, affordable_rows: int, seconds: float) -> dict[str, Any] | None:
    """The grid is as fine as `seconds` allow."""
    if not isinstance(run.model, Module):
        return None
    weights = [x for x in run.model.parameters() if x.requires_grad and x.ndim > 1]
    if not 0 < (count := sum(x.size for x in weights)) <= _MOST_WEIGHTS:
        raise UsageError(f"It takes 1 to {_MOST_WEIGHTS:,} weights, but {count:,} are trained.")
    examples = ExampleSource(run.data, "training")
    rows = min(max(affordable_rows // _SIDES[1] ** 2, _FEWEST_ROWS), _MOST_ROWS, 8 * run.batch_size)
    numbers = examples.spread(rows)
    arrays, target_array = examples.pick(numbers)
    inputs = type(arrays)(map(tensor, arrays))
    targets = None if target_array is None else tensor(target_array)
    generator = np.random.default_rng(0)
    directions = [[tensor(_direction(x.numpy(), generator)) for _ in range(2)] for x in weights]

    @compile(precision=run.precision)
    def loss_at(across: Tensor, down: Tensor) -> Tensor:
        with undone(run.model):
            for weight, (first, second) in zip(weights, directions, strict=True):
                weight.assign(weight + across * first + down * second)
            return batch_mean("The loss", run.loss, call(run.model, inputs), targets)

    loss_at(0.0, 0.0).item()  # compiles
    began = time.perf_counter()
    loss_at(0.0, 0.0).item()
    affordable = seconds / max(time.perf_counter() - began, 1e-6)
    places = np.linspace(-1, 1, next((n for n in _SIDES if n * n <= affordable), _SIDES[-1]))
    losses = [[loss_at(across, down).item() for across in places] for down in places]
    return {"losses": losses, "count": len(numbers)}


def _direction(weights: Array, generator: np.random.Generator) -> Array:
    rows = weights.reshape(len(weights), -1)
    draws = generator.standard_normal(rows.shape, np.float32)
    draws *= (np.linalg.norm(rows, axis=1) / np.linalg.norm(draws, axis=1))[:, None]
    return draws.reshape(weights.shape)
