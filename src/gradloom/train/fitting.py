"""`gl.fit` and `gl.evaluate`."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from gradloom.checks import checked_count
from gradloom.data.examples import Examples, Rows
from gradloom.errors import UsageError
from gradloom.formats.trained_inputs import remember_batch
from gradloom.nn.module import Module
from gradloom.optim import Optimizer
from gradloom.optim.lr_scheduler import LRScheduler
from gradloom.train.arguments import require_model, require_optimizer
from gradloom.train.callbacks import as_callbacks
from gradloom.train.checkpoints.keeper import Checkpoint
from gradloom.train.distributed.mpi import processes_for_a_run
from gradloom.train.distributed.processes import Processes
from gradloom.train.epochs import Evaluation
from gradloom.train.feeds import Batching
from gradloom.train.finite import require_no_nan
from gradloom.train.forms import Source, as_source, is_single_use, some_inputs
from gradloom.train.history import History
from gradloom.train.loop import Loop, Options
from gradloom.train.metrics.measures import (
    MeanFunction,
    require_loss,
    resolve_metrics,
    warn_of_repeated_activation,
)
from gradloom.train.named import NamedRows, own_loss
from gradloom.train.run import Callback, Run
from gradloom.train.steps import Objective


def fit(
    model: Callable[..., Any],
    data: Any,
    *,
    loss: MeanFunction | None = None,
    optimizer: Optimizer,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 32,
    validation: Any = None,
    metrics: Iterable[str | MeanFunction] | None = None,
    callbacks: Iterable[Callback | LRScheduler] | None = None,
    checkpoint: str | os.PathLike[str] | Checkpoint | None = None,
    shuffle: bool = True,
    precision: str = "f32",
    progress: bool = True,
) -> History:
    """Train for `epochs` (one by default) or for `steps`, and return one value an epoch.

    The keys are "loss" and each metric's name, and the same after "val_" with `validation`.
    `data` is (x, y), ((a, b), y), (x, None), or an iterable of such batches, which are taken as
    they come: `batch_size` and `shuffle` do not apply to them. A dict, alone or in place of x,
    holds the model's arguments by name. Without `loss`, the model returns its own.
    """
    require_model(model)
    loss = own_loss if loss is None else loss
    require_loss(loss)
    require_optimizer(optimizer)
    warn_of_repeated_activation(model, loss)
    objective = Objective(model, loss, resolve_metrics(metrics), precision)
    batch_size = checked_count("batch_size", batch_size)
    source = as_source(data)
    held_out = None if validation is None else as_source(validation)
    on_first_batch = functools.partial(_look_at_first_batch, model)
    batching = Batching(batch_size, bool(shuffle), has_batch_norm(model), on_first_batch)
    total_steps, total_epochs = _totals(epochs, steps, batching.steps_in_epoch(source))
    _require_reusable(source, "data", epochs)
    _require_reusable(held_out, "validation", total_epochs)
    names = objective.names
    require_no_nan(source, "data")
    if held_out is not None:
        require_no_nan(held_out, "validation data")
        names += [f"val_{name}" for name in names]
    run = Run(
        model=model,
        loss=loss,
        optimizer=optimizer,
        data=source,
        validation=held_out,
        batch_size=batch_size,
        precision=precision,
        result_names=names,
        total_steps=total_steps,
        total_epochs=total_epochs,
    )
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint(checkpoint)
    options = Options(
        objective, batching, as_callbacks(callbacks), checkpoint, steps is not None, progress
    )
    if isinstance(source, Examples):
        _remember(model, source)
    with processes_for_a_run() as processes:
        Loop(run, options, processes).train()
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
    """The loss and each metric over all of `data`, in eval mode.

    With neither, it is the loss that the model itself returns.
    """
    require_model(model)
    loss = own_loss if loss is None and not metrics else loss
    if loss is not None:
        require_loss(loss)
    objective = Objective(model, loss, resolve_metrics(metrics), precision)
    batch_size = checked_count("batch_size", batch_size)
    return Evaluation(objective, as_source(data), batch_size, Processes()).measure()


def _look_at_first_batch(model: object, batch: Rows) -> None:
    require_no_nan(batch, "first batch")
    _remember(model, batch)


def _remember(model: object, examples: Examples) -> None:
    if not isinstance(examples, NamedRows):  # a file notes only inputs that go by position
        remember_batch(model, some_inputs(examples))


def has_batch_norm(model: object) -> bool:
    """It cannot learn from a batch of one row."""
    parts = model.modules() if isinstance(model, Module) else []
    return any(hasattr(type(part), "statistics_frozen") for part in parts)  # imported ones too


def _totals(
    epochs: int | None, steps: int | None, epoch_length: int | None
) -> tuple[int | None, int | None]:
    """The run's steps and epochs, as far as they are known."""
    if epochs is not None and steps is not None:
        raise UsageError(f"Got both epochs={epochs} and steps={steps}. Leave one out.")
    if steps is None:
        epochs = checked_count("epochs", 1 if epochs is None else epochs)
        return epochs * epoch_length if epoch_length else None, epochs
    steps = checked_count("steps", steps)
    return steps, -(-steps // epoch_length) if epoch_length else None


def _require_reusable(source: Source | None, name: str, epochs: int | None) -> None:
    if is_single_use(source) and epochs is not None and epochs > 1:
        raise UsageError(
            f"{name} is a {type(source).__name__}, which would be used up after the first of "
            f"{epochs} epochs. Pass a list, or an object whose __iter__ starts afresh."
        )
