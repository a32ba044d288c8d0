"""`gl.fit` and `gl.evaluate`."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gradloom.data.examples import Examples
from gradloom.dtypes import Array
from gradloom.errors import GradloomError, UsageError
from gradloom.optim import Optimizer
from gradloom.tensors.context import no_grad
from gradloom.train.arguments import in_mode, require_count, require_model
from gradloom.train.epochs import Epochs, Objective
from gradloom.train.feeds import steps_in_epoch
from gradloom.train.forms import Source, as_source, is_single_use
from gradloom.train.metrics import MeanFunction, require_loss, resolve_metrics
from gradloom.train.progress import Progress


def fit(
    model: Callable[..., Any],
    data: Any,
    *,
    loss: MeanFunction,
    optimizer: Optimizer,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 32,
    validation: Any = None,
    metrics: Iterable[str | MeanFunction] | None = None,
    shuffle: bool = True,
    precision: str = "f32",
    progress: bool = True,
) -> dict[str, list[float]]:
    """Train for `epochs` (one by default) or for `steps`, and return one value an epoch.

    The keys are "loss" and each metric's name, and the same after "val_" with `validation`.
    `data` is (x, y), ((a, b), y), (x, None), or an iterable of such batches, which are taken as
    they come: `batch_size` and `shuffle` do not apply to them.
    """
    require_model(model)
    require_loss(loss)
    if not callable(getattr(optimizer, "minimize", None)) or isinstance(optimizer, type):
        raise UsageError(
            "optimizer is one from gradloom.optim, such as optim.AdamW(model.parameters()), but "
            f"got {optimizer!r}."
        )
    objective = Objective(model, loss, resolve_metrics(metrics))
    batch_size = require_count("batch_size", batch_size)
    source = as_source(data)
    held_out = None if validation is None else as_source(validation)
    epoch_length = steps_in_epoch(source, batch_size, shuffle)
    run = _Run(
        epochs, steps, epoch_length, is_exact=isinstance(source, Examples), is_shown=progress
    )
    _require_reusable(source, "data", epochs)
    _require_reusable(held_out, "validation", run.epochs)

    training = Epochs(objective, source, batch_size, precision, optimizer, shuffle)
    validating = None
    try:
        while not run.is_over:
            with in_mode(model, training=True):
                results = training.run(run.steps_left, run.watch)
            if held_out is not None:
                # Made late, to see the memory that training has left free.
                validating = validating or Epochs(objective, held_out, batch_size, precision)
                with in_mode(model, training=False), no_grad():
                    results |= {f"val_{name}": mean for name, mean in validating.run().items()}
            run.end_epoch(results)
    finally:
        run.progress.clear()
    return run.history


def evaluate(
    model: Callable[..., Any],
    data: Any,
    *,
    loss: MeanFunction | None = None,
    metrics: Iterable[str | MeanFunction] | None = None,
    batch_size: int = 128,
    precision: str = "f32",
) -> dict[str, float]:
    """The mean of the loss and of each metric over `data`, in eval mode."""
    require_model(model)
    if loss is not None:
        require_loss(loss)
    objective = Objective(model, loss, resolve_metrics(metrics))
    if not objective.names:
        raise UsageError("There is nothing to measure. Pass loss=, metrics= or both.")
    epochs = Epochs(objective, as_source(data), require_count("batch_size", batch_size), precision)
    with in_mode(model, training=False), no_grad():
        return epochs.run()


def _require_reusable(source: Source | None, name: str, epochs: int | None) -> None:
    if is_single_use(source) and epochs is not None and epochs > 1:
        raise UsageError(
            f"{name} is a {type(source).__name__}, which would be used up after the first of "
            f"{epochs} epochs. Pass a list, or an object whose __iter__ starts afresh."
        )


class _Run:
    """How long training lasts, how far it has come, and what it has measured."""

    def __init__(
        self,
        epochs: int | None,
        steps: int | None,
        epoch_length: int | None,
        *,
        is_exact: bool,
        is_shown: bool,
    ) -> None:
        """Unless `is_exact`, `epoch_length` is a user's word, and good only for the bar."""
        if epochs is not None and steps is not None:
            raise UsageError(f"Got both epochs={epochs} and steps={steps}. Leave one out.")
        self._step_limit = None if steps is None else require_count("steps", steps)
        if steps is None:
            self.epochs: int | None = require_count("epochs", 1 if epochs is None else epochs)
            steps = epoch_length and self.epochs * epoch_length
            self._step_limit = steps if is_exact else None
        else:
            self.epochs = -(-steps // epoch_length) if epoch_length else None
        self.history: dict[str, list[float]] = {}
        self.progress = Progress(self.epochs, steps, is_shown=is_shown)
        self._epochs_done = self._steps_done = 0

    @property
    def steps_left(self) -> int | None:
        return None if self._step_limit is None else self._step_limit - self._steps_done

    @property
    def is_over(self) -> bool:
        return self._epochs_done == self.epochs if self._step_limit is None else not self.steps_left

    def watch(self, losses: Array, seconds: float) -> None:
        are_finite = np.isfinite(losses)
        if not are_finite.all():
            first = int(are_finite.argmin())
            raise GradloomError(
                f"The loss became {losses[first]} at step {self._steps_done + first + 1}, in epoch "
                f"{self._epochs_done + 1}. Check the data for NaN, infinite and unscaled values, "
                "or start again with a lower learning rate."
            )
        self._steps_done += len(losses)
        self.progress.advance(len(losses), float(losses.mean()), seconds)

    def end_epoch(self, results: dict[str, float]) -> None:
        self._epochs_done += 1
        for name, mean in results.items():
            self.history.setdefault(name, []).append(mean)
        self.progress.end_epoch(results, is_last=self.is_over)
